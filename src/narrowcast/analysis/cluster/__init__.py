"""Where samples and trials are run: in this process, or on a Dask cluster."""
