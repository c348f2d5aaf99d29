"""Printing the entries of a config store."""

from collections.abc import Callable, Sequence

from densedisp_edge.errors import InputError


def print_stored_entries(
    header: Sequence[str], names: Sequence[str], load_row: Callable[[str], Sequence[str]], empty_message: str
) -> None:
    """Print a table with the row `load_row(name)` for each of `names`, or `empty_message` if there are none.

    Raises:
        InputError: `load_row` raised it for some entries. The other entries are printed first.
    """
    from densedisp_edge.cli.terminal import print_table

    rows, errors = [], []
    for name in names:
        try:
            rows.append(load_row(name))
        except InputError as error:
            errors.append(str(error))
    if rows:
        print_table(header, rows, text_columns=len(header))
    if errors:
        raise InputError(" ".join(errors))
    if not names:
        print(empty_message)
