"""Safe access to untrusted HDF5, zarr, npz, parquet, image and video files, and to the hub."""
