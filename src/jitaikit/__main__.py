"""The entry point of `python -m jitaikit`."""

from jitaikit.cli import main

if __name__ == "__main__":
    main()
