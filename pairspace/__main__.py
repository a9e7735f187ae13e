"""The `pairspace` program."""

from pairspace.cli import main


def run() -> None:
    main()


if __name__ == "__main__":
    run()
