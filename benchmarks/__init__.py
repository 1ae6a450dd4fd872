"""narrowcast beside its peers. Run with `./dev benchmark`."""
