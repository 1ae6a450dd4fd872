"""Where samples are run: in this process, or on a Dask cluster."""
