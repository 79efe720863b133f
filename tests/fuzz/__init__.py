"""Random programs, compiled and compared with eager. Run `python -m tests.fuzz --help`."""
