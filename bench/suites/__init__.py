"""Each module is a suite. It has `jobs(folder: Path) -> Iterator[Job]`, and keeps its files in `folder`."""
