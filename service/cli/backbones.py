"""`topwork backbones`."""

from cyclopts import App

from topwork.finetune.core.errors import InputError, listed, printable

app = App(
    name="backbones",
    sort_key=10,
    help="List the backbones that Topwork chooses among, or download them.",
)


@app.default
def show() -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from topwork.finetune.core import catalogue

    table = Table("Backbone", "Size", "Licence", "Use", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].overflow, table.columns[1].justify = "fold", "right"
    for entry in catalogue.CATALOGUE:
        is_small = entry in catalogue.small(entry.use)
        use = entry.use + ("" if is_small else ", on small sets or a GPU")
        table.add_row(entry.name, f"{entry.megabytes:,} MB", entry.licence, use)
    screen = Console()
    screen.width = screen.width if screen.is_terminal else 200  # Names stay whole in a pipe.
    screen.print(table)
    print("--backbone takes any other transformers or timm model too.")


@app.command
def download(*names: str, tokenizer: tuple[str, ...] = ()) -> None:
    """Fetch weights and vocabularies into HF_HOME, to copy to a machine with no network.

    Args:
        names: Backbones. Default: the whole catalogue and three tiktoken vocabularies.
        tokenizer: A tiktoken encoding or model name; repeatable.
    """
    from huggingface_hub.constants import HF_ASSETS_CACHE, HF_HUB_CACHE

    from topwork.finetune.core import catalogue
    from topwork.service import downloads

    missing = []
    backbones = [name for each in names for name in catalogue.named_in(each)]
    for name, fault in downloads.download(backbones, tokenizer):
        print(printable(f"Skipped {name}: {fault}" if fault else f"Fetched {name}."), flush=True)
        missing += [name] if fault else []
    if missing:
        raise InputError(f"Could not fetch {listed(missing)}.")
    print(
        f"They are in {HF_HUB_CACHE} and {HF_ASSETS_CACHE}. On the other machine, put these in "
        "$HF_HOME as hub and assets, and set HF_HUB_OFFLINE=1."
    )
