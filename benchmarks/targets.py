"""Prints a figure beside its target."""


def report(figure: str, found: str, target: str, met: bool) -> None:
    print(f"{figure}: {found} (target: {target}; {'met' if met else 'MISSED'})", flush=True)
