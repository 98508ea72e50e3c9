"""Markdown tables, printed one row at a time as results arrive."""


def print_header(label_columns: list[str], number_columns: list[str]) -> None:
    print()
    print_row(*label_columns, *number_columns)
    print("|" + "---|" * len(label_columns) + "--:|" * len(number_columns))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
