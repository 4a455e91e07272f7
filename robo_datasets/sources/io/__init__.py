"""Safe access to untrusted HDF5, zarr, npz, parquet and video files, and to the hub."""
