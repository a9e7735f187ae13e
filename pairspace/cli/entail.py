"""Commands that check a claim about a photo, element by element."""

import json
from pathlib import Path
from typing import Any

import click

from pairspace.cli import options
from pairspace.cli.help import group
from pairspace.cli.results import allow_leaks
from pairspace.errors import counted

_claim = options.together(
    click.option("--amr", metavar="GRAPH", help="The claim, as in '(r / ride-01 :ARG0 (b / boy))'."),
    click.option("--state", metavar="NAME", help="With --object, a claim in place of --amr."),
    click.option("--object", metavar="NAME", help="The object of that claim."),
)


@group()
def entail() -> None:
    """Say which parts of a claim a photo supports, leaves open or contradicts."""


@entail.command()
@click.argument("dataset", type=options.PATH)
@options.layout
@click.option("--out", required=True, type=options.PATH, metavar="CSV", help="The table to write.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Decides the wrong words.  [0]")
@click.option("--by-frequency", is_flag=True, help="Draw wrong words as often as they are right, which is harder.")
@options.overwrite
def claims(dataset: Path, layout: dict[str, Any], out: Path, **choices: Any) -> None:
    """Make one true and three false claims for each photo of a data set.

    \b
    Example: pairspace entail claims data/ut-zappos --out claims.csv
    """
    from pairspace.data import read_dataset
    from pairspace.entail import write_pair_claims
    from pairspace.storage.ownership import require_apart

    require_apart(out, [dataset])
    count = write_pair_claims(read_dataset(dataset, **layout), out, **choices)
    click.echo(f"{count:,} claims are written to {out}.")


@entail.command()
@_claim
def elements(amr: str | None, state: str | None, object: str | None) -> None:
    """List a claim's elements, which are its nodes and tuples.

    \b
    Example: pairspace entail elements --amr '(r / ride-01 :ARG0 (b / boy) :ARG1 (m / motorcycle))'
    """
    from pairspace.entail.claims import claim_elements

    click.echo("\n".join(element.name for element in claim_elements(amr, state, object)))


@entail.command()
@click.argument("file", type=options.FILE)
def check(file: Path) -> None:
    """Count a file's claims and elements, and score trivial baselines on them.

    \b
    Example: pairspace entail check amr_annotations.json
    """
    from pairspace.entail import read_claims
    from pairspace.entail.report import claims_tables
    from pairspace.report.formats import blocks_text

    click.echo(blocks_text(claims_tables(read_claims(file))))


@entail.command()
@click.argument("files", nargs=-1, required=True, type=options.FILE, metavar="CLAIMS...")
@options.out("CACHE")
@click.option("--images", type=options.PATH, metavar="DIR", help="Where paths start.  [beside the file]")
@click.option("--grid", type=click.IntRange(2, 4), metavar="N", help="Regions along each side of a photo.  [3]")
@click.option("--text-model", metavar="NAME", help="The text encoder.  [sentence-transformers/all-MiniLM-L6-v2]")
@click.option("--size", metavar="N", help="The side of the square that the backbone is given.  [its own]")
@options.together(options.backbone, options.device, options.overwrite)
def extract(files: tuple[Path, ...], out: Path, **choices: Any) -> None:
    """Cache the regions of the claims' photos, and the words of their elements.

    A CLIP or SigLIP backbone knows already what words look like, so it suits few photos and many words.
    Given --grid or --text-model, it is used as any other backbone is.

    \b
    Example: pairspace entail extract claims.csv --out caches/claims
    Example: pairspace entail extract claims.csv --out caches/claims --backbone google/siglip-base-patch16-224
    """
    from pairspace.entail import extract_claims

    aligned = not (choices["grid"] or choices["text_model"])
    cache = extract_claims(files, out, aligned=aligned, **options.given(choices))
    click.echo(f"{out}: {counted(len(cache.photos.dataset), 'photo')} and {counted(len(cache.words.dataset), 'word')}")


@entail.command()
@click.argument("cache", type=options.PATH)
@options.out("RUN")
@click.option(
    "--claim-weight", type=float, metavar="X", help="The weight of the claim classifier's loss; 0 turns it off.  [0.5]"
)
@click.option("--instance-weight", type=float, metavar="X", help="The weight of the multiple-instance loss.  [1]")
@click.option("--structural-weight", type=float, metavar="X", help="The weight of the structural loss.  [1]")
@click.option("--control", type=click.Choice(["none", "text-only", "shuffled"]), help="Blank or shuffle the photos.")
@click.option("--lr", metavar="X", help="AdamW's first learning rate, which falls to 0.  [0.001]")
@click.option("--weight-decay", metavar="X", help="The strength of AdamW's decay.  [0.05]")
@click.option("--dropout", metavar="X", help="Share of hidden units dropped.  [0.3]")
@click.option("--batch-size", metavar="N", help="Claims in a step.  [128]")
@click.option("--epochs", metavar="N", help="Passes over the training claims.  [10]")
@click.option("--seed", metavar="N", help="Decides initial weights, batches and every random draw.  [0]")
@options.together(options.device, options.overwrite)
def train(cache: Path, out: Path, **choices: Any) -> None:
    """Train on whole-claim labels, and keep the best epoch on validation.

    \b
    Example: pairspace entail train caches/claims --out runs/claims
    """
    from pairspace.entail import evaluate, train
    from pairspace.entail.report import judgement_table
    from pairspace.report.formats import table_text

    run = train(cache, out, **options.given(choices))
    judgement = evaluate(run.path, "val", device=choices["device"])
    click.echo(table_text(judgement_table(judgement)))


@entail.command()
@click.argument("run", type=options.PATH)
@click.option("--split", type=click.Choice(["val", "test"]), default="test", help="The claims to score.  [test]")
@click.option("--cache", type=options.PATH, metavar="CACHE", help="Other claims, or the cache if it has moved.")
@click.option("--out", type=options.PATH, metavar="DIR", help="Write the table and its plot here too.")
@options.together(allow_leaks, options.device, options.as_json)
def evaluate(run: Path, out: Path | None, as_json: bool, **choices: Any) -> None:
    """Score a run's verdicts, beside trivial baselines.

    \b
    Example: pairspace entail evaluate runs/claims --out runs/claims/report
    """
    from pairspace.entail import evaluate
    from pairspace.entail.report import judgement_table, write_report
    from pairspace.report.formats import table_text

    judgement = evaluate(run, **choices)
    click.echo(json.dumps(judgement.as_dict()) if as_json else table_text(judgement_table(judgement)))
    if out:
        page = write_report(judgement, out)
        click.echo(f"\nReport, with its plot: {page}", err=as_json)


@entail.command()
@click.argument("run", type=options.PATH)
@click.argument("photos", nargs=-1, required=True, type=options.PATH, metavar="PHOTO...")
@options.together(_claim, options.as_json, options.weights, options.device, options.skip_unreadable)
def predict(run: Path, photos: tuple[Path, ...], as_json: bool, **choices: Any) -> None:
    """Give a verdict on each element of a claim, for each photo.

    \b
    Example: pairspace entail predict runs/claims shoe.jpg --state Suede --object Boots.Ankle
    """
    from pairspace.cli.photos import echo_answers
    from pairspace.entail import predict

    echo_answers(lambda: predict(run, photos, **choices), lambda found: _echo_findings(found, as_json))


def _echo_findings(found: Any, as_json: bool) -> None:
    from pairspace.entail.prediction import Finding

    findings = [
        each if isinstance(each, Finding) else Finding(each.image, f"cannot be read: {each.reason}", [])
        for each in found
    ]
    if as_json:
        records = []
        for finding in findings:
            records.append(finding._asdict() | {"elements": [verdict._asdict() for verdict in finding.elements]})
        click.echo(json.dumps(records))
        return
    for finding in findings:
        click.echo(f"{finding.image}: {finding.label}")
        for verdict in finding.elements:
            click.echo(f"  {verdict.label:<12}  {verdict.confidence:.2f}  {verdict.element}")
