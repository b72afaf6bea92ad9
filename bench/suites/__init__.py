"""One module per suite. Each has `jobs(folder: Path) -> Iterator[Job]`, and keeps its files in `folder`."""
