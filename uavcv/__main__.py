"""`python -m uavcv`."""

from uavcv.cli import main

if __name__ == "__main__":
    main()
