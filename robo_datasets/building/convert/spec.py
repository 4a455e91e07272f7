"""The fields of a dataset that is being built, and how two sources' fields differ."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from robo_datasets.errors import listed
from robo_datasets.selection import covers
from robo_datasets.store.fields import FLAGS, IDENTITY, METADATA, Field

ORIGIN_SUFFIX = "_origin_ns"


@dataclasses.dataclass(frozen=True)
class Spec:
    """The fields that every episode must have, and where they were taken from."""

    fields: tuple[Field, ...]
    metadata: tuple[Field, ...]
    taken_from: str
    is_shared: bool = False  # By several sources, whose further metadata is left out.

    @classmethod
    def of(cls, fields: Mapping[str, Field], *, taken_from: str) -> "Spec":
        """Orders an episode's step fields and scalars, and adds those that every dataset has."""
        steps = sorted((f for f in fields.values() if not f.name.startswith(METADATA)), key=lambda f: f.name)
        extras = sorted((f for f in fields.values() if f.name.startswith(METADATA)), key=lambda f: f.name)
        return cls(
            (*steps, *(flag for flag in FLAGS if flag.name not in fields)),
            (*IDENTITY, *(msgspec.structs.replace(f, name=f.name.removeprefix(METADATA)) for f in extras)),
            taken_from,
        )

    @classmethod
    def joined(cls, specs: Sequence["Spec"]) -> "Spec":
        """Returns the first one's fields, with the metadata that all have, and the origin of any clock."""
        if len(specs) == 1:
            return specs[0]
        kinds = [{(field.name, field.is_text) for field in spec.metadata} for spec in specs]
        shared = {
            field.name: field
            for spec in reversed(specs)
            for field in spec.metadata[len(IDENTITY) :]
            if all((field.name, field.is_text) in each for each in kinds) or field.name.endswith(ORIGIN_SUFFIX)
        }
        fields = {field.name: field for field in specs[0].fields}
        for field in (field for spec in specs for field in spec.fields if field.name in fields):
            ours = fields[field.name]
            widest = "float32" if ours.encoding == "plain" and field.dtype == "float32" else ours.dtype
            fields[field.name] = msgspec.structs.replace(ours, names=ours.names or field.names, dtype=widest)
        return cls(
            (*fields.values(),), (*IDENTITY, *(shared[name] for name in sorted(shared))), specs[0].taken_from, True
        )

    def layout(self) -> tuple[tuple[object, ...], ...]:
        return tuple((field.name, field.dtype, field.shape, field.encoding) for field in self.fields + self.metadata)


def mismatch(found: Field, wanted: Field) -> tuple[str, str, str] | None:
    """Describes both sides of a field that cannot be stored as the other, and names the remedy."""
    same_type = found.dtype == wanted.dtype or (found.is_numeric and wanted.is_numeric)
    if not same_type or (found.shape, found.is_camera) != (wanted.shape, wanted.is_camera):
        is_size = found.is_camera and wanted.is_camera and same_type and found.shape[2] == wanted.shape[2]
        remedy = (
            "Give all one size with --resize" if is_size else "Leave it out with --fields, or mend it with --transform"
        )
        return found.describe(), wanted.describe(), remedy
    if found.names and wanted.names and found.names != wanted.names:
        return (
            f"[{', '.join(found.names)}]",
            f"[{', '.join(wanted.names)}]",
            "Order and name them alike with --transform",
        )
    return None


def differences(first: Spec, second: Spec, names: tuple[str, str]) -> Iterator[str]:
    """Yields each way in which the steps of two sources disagree, with the option that would settle it."""
    ours, theirs = ({field.name: field for field in spec.fields} for spec in (first, second))
    for name in sorted(ours.keys() ^ theirs.keys()):
        owner, field, other = (names[0], ours[name], theirs) if name in ours else (names[1], theirs[name], ours)
        alike = [key for key in other if key not in ours.keys() & theirs.keys() and not mismatch(other[key], field)]
        if not field.is_camera:  # Any two scalars have one shape, such as a clock and a discount.
            alike = [
                key for key in alike if field.size > 1 and covers("observation", key) == covers("observation", name)
            ]
        pair = (f"{alike[0]}={name}" if name in ours else f"{name}={alike[0]}") if len(alike) == 1 else "OLD=NEW"
        yield f"only {owner} has {name!r}. Leave it out with --fields, or match it to another with --rename {pair}"
    for name in sorted(ours.keys() & theirs.keys()):
        if found := mismatch(ours[name], theirs[name]):
            yield f"{name!r} is {found[0]} in {names[0]} but {found[1]} in {names[1]}. {found[2]}"


def format_differences(specs: Mapping[str, Spec]) -> Iterator[str]:
    """Names the cameras that only some sources hold as video. Either way, the others' frames are not copied."""
    cameras: dict[str, dict[str, str]] = {}
    for name, spec in specs.items():
        for field in (field for field in spec.fields if field.is_camera):
            cameras.setdefault(field.name, {})[name] = field.encoding
    for camera, found in cameras.items():
        if {*found.values()} > {"video"}:
            formats = listed([f"{encoding} from {name}" for name, encoding in found.items()])
            yield f"{camera!r} would be {formats}. Choose one with --image-format"
