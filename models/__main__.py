"""`python -m models NAME...` fetches models and prints their paths, one a line."""

import argparse
import sys

import models


def main() -> None:
    names = [*models.NAMES, "labels"]
    parser = argparse.ArgumentParser(
        prog="python -m models",
        description="Fetch models, or the ImageNet labels, and print their paths.",
        epilog="names: all, " + ", ".join(names),
    )
    parser.add_argument("names", nargs="+", choices=[*names, "all"], metavar="NAME")
    chosen = parser.parse_args().names
    for name in names if "all" in chosen else chosen:
        try:
            print(models.labels() if name == "labels" else models.fetch(name), flush=True)
        except models.Unavailable as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
