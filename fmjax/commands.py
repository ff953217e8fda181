"""What each subcommand does, given its arguments."""

import json
import logging
import threading
from argparse import Namespace
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import numpy as np

import fmjax
from fmjax.config import READING_KEYS
from fmjax.data.totals import is_labelled_total
from fmjax.errors import InputError
from fmjax.experiment import folders, printing
from fmjax.experiment.settings import full_key, load_config, parse_overrides
from fmjax.files import atomic
from fmjax.fitted.explain import Explanation
from fmjax.fitted.model import Fitted
from fmjax.fitted.requests import Request
from fmjax.io.concatenate import join_sources
from fmjax.io.locations import STDIN
from fmjax.io.overlap import check_outputs
from fmjax.io.sources import without_empty_rows
from fmjax.io.table import Source, Table
from fmjax.io.writers import output_file, output_format, table_writer, write_frame, write_table
from fmjax.markup import printable
from fmjax.models import registry
from fmjax.xla_cache import enable_xla_cache


def set_up() -> None:
    """Keep XLA's compilations on disk, and show notices. Only the command sets global options."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("fmjax: %(message)s"))
    logging.getLogger("fmjax").addHandler(handler)
    logging.getLogger("fmjax").setLevel(logging.INFO)
    logging.getLogger("fmjax").propagate = False
    enable_xla_cache()


def run_command(args: Namespace) -> None:
    _run(args, args.config, Path(args.config).stem)


def fit_command(args: Namespace) -> None:
    data = {key: getattr(args, key) for key in ("train", "validation", "test", "target")}
    config = {
        "data": {key: value for key, value in data.items() if value is not None},
        "train": {"start": args.start} if args.start else {},
    }
    _run(
        args,
        config,
        "stdin" if args.train == STDIN else Path(args.train).name.partition(".")[0] or "fit",
    )


def sweep_command(args: Namespace) -> None:
    out = args.out or folders.RUNS / f"{Path(args.config).stem}-sweep"
    fmjax.sweep(args.config, out=out, verbose=True, jobs=args.jobs, **_overrides(args, args.config))


def compare_command(args: Namespace) -> None:
    from fmjax.experiment.comparing import as_text, tabulate

    check_outputs([args.output], stored=args.folders)
    summary = tabulate(args.folders, args.by, args.metric, args.baseline, args.columns)
    style = args.format
    if style is None and args.output:
        style = {".tex": "latex", ".md": "markdown"}.get(args.output.suffix, "csv")
    if style == "csv":
        return write_table(summary.columns(), args.output)
    with output_file(args.output) as file:
        file.write(as_text(summary, style or "table").encode())


def _run(args: Namespace, config: Any, name: str) -> None:
    overrides, out = _overrides(args, config), args.out
    if args.distributed or args.coordinator:
        if out is None:
            raise InputError("several hosts need --out, on storage that they share")
        _join_hosts(args)
    # The report needs matplotlib, which takes half a second to import. The kernels need no lock.
    threading.Thread(target=import_module, args=["matplotlib.figure"]).start()
    out = out or (folders.latest if args.resume else folders.next_free)(name)
    fmjax.run(
        config, out=out, overwrite=args.overwrite, resume=args.resume, verbose=True, **overrides
    )


def _join_hosts(args: Namespace) -> None:
    if not args.coordinator:
        try:
            return jax.distributed.initialize()
        except ValueError:
            raise InputError(
                "no cluster was found; give --coordinator, --hosts, --host-id"
            ) from None
    if args.hosts is None or args.host_id not in range(args.hosts):
        raise InputError("--coordinator needs --hosts N, and a --host-id from 0 to N − 1")
    address = {
        "coordinator_address": args.coordinator,
        "coordinator_bind_address": args.coordinator,
    }
    jax.distributed.initialize(
        **address,
        num_processes=args.hosts,
        process_id=args.host_id,
        cluster_detection_method="deactivate",
    )


def _overrides(args: Namespace, config: Any) -> dict[str, Any]:
    """Checked, and under their full keys, so that none is taken for an argument of `run`."""
    overrides = {".".join(full_key(k)): v for k, v in parse_overrides(args.overrides).items()}
    load_config(config, overrides)
    return overrides


def predict_command(args: Namespace) -> None:
    model = _model(args, args.output, [args.data])
    rows, empty, unseen = 0, 0, Counter[str]()
    with table_writer(args.output) as write:
        for source in model.sources(args.data):
            request = model.encoded(source, count=True)
            columns = _predictions(model, request)
            if args.std:
                columns["std"] = model.predict_std(source)
            if args.interval is not None:
                columns["lower"], columns["upper"] = model.predict_interval(source, args.interval).T
            write(_with_kept(source, args.keep, columns))
            rows += len(source)
            empty += len(source) - len(without_empty_rows(source))
            unseen.update(request.unseen)
    if empty:
        printing.note(f"{empty:,} rows have nothing in any cell, and are scored as missing values")
    if isinstance(source, Table) and len(source) > 3 and is_labelled_total(source, len(source) - 1):
        printing.note("the last row looks like totals; it is scored like the others")
    if listed := [f"{name} {count:,}" for name, count in unseen.items() if count]:
        printing.note(f"of {rows:,} rows, with an unseen value: {', '.join(listed)}")


def recommend_command(args: Namespace) -> None:
    words = [*filter(None, [args.users]), *args.overrides]  # argparse cannot tell them apart
    paths = [
        word for word in words if full_key(word.partition("=")[0])[0] != "data" or "=" not in word
    ]
    args.users = Path(paths[0]) if paths else None
    args.overrides = [word for word in words if word not in paths[:1]]
    inputs = [path for path in (args.users, args.candidates, args.history) if path]
    if (args.vectors or args.similar_to) and (inputs or args.user or args.context):
        raise InputError("--vectors and --similar-to take no users, context, candidates or history")
    model = _model(args, args.output, inputs)
    model = model.fold_in(args.history) if args.history else model
    finder = model.recommender(args.user_column, args.item_column)
    if args.vectors:
        ids, vectors = finder.item_vectors()
        columns = {finder.item: ids} | {f"v{i}": column for i, column in enumerate(vectors.T)}
        return write_table(columns, args.output)
    if args.similar_to:
        return write_frame(finder.similar_items(args.similar_to, args.k), args.output)
    users = (
        args.user
        or args.users
        or finder.users(args.history and finder.table_of(args.history, finder.user))
    )
    context = dict(pair.partition("=")[::2] for pair in args.context)
    options = {
        "context": context,
        "candidates": args.candidates,
        "exclude_seen": not args.include_seen,
    }
    write_frame(finder.recommend(users, args.k, **options), args.output)


def explain_command(args: Namespace) -> None:
    model = _model(args, args.output, [args.data], plot=args.plot)
    sources = model.sources(args.data)
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        raise InputError(f"{args.plot}: a plot is a .png, .svg or .pdf")
    if args.keep and args.table != "values":
        printing.note("--keep applies only to --table values")
    if args.plot or args.table != "values":  # these take all the rows together
        sources = iter([source := join_sources(list(sources))])
        found = model.explain(source, label=args.label)
    if args.plot:
        with atomic(args.plot) as scratch:
            found.plot(args.row).savefig(scratch)
    if args.table == "values":
        with table_writer(args.output) as write:
            for part in sources:
                columns = _shapley_values(model.explain(part, label=args.label))
                write(_with_kept(part, args.keep, columns))
        return None
    if args.table == "pairs":
        return write_frame(found.pairs(args.row or 0), args.output)
    write_frame(getattr(found, args.table)().rename_axis("(column)").reset_index(), args.output)


def _shapley_values(found: Explanation) -> dict[str, Any]:
    added: dict[str, Any] = {"base": np.full(len(found.array), found.base), "score": found.scores}
    added |= {"offset": found.offsets} if np.ndim(found.offsets) else {}
    names = [f"{name}_value" if name in added else name for name in found.columns]
    return dict(zip(names, found.array.T, strict=True)) | added


def _predictions(model: Fitted, request: Request) -> dict[str, Any]:
    if not model.target.classes:
        return {"prediction": model.predictor.outputs(request, "prediction")["prediction"]}
    found = model.predictor.outputs(request, "score", "probability", "label")
    score, probability, label = found["score"], found["probability"], found["label"]
    if model.target.task == "binary":
        return {"probability": probability[:, 1], "score": score, "label": label}
    columns: dict[str, Any] = {}
    for kind, values in [("probability", probability), ("score", score)]:
        columns |= {f"{kind}_{c}": values[:, i] for i, c in enumerate(model.target.classes)}
    return columns | {"label": label}


def _with_kept(source: Source, keep: list[str], columns: dict[str, Any]) -> dict[str, Any]:
    if not keep:
        return columns
    if not isinstance(source, Table):
        raise InputError(f"{source.source} has no named columns to keep")
    names = [n for name in keep for n in ([name] if name in source else name.split(","))]
    return {
        f"input_{n}" if n in columns else n: source[n] for n in map(source.resolve, names)
    } | columns


def evaluate_command(args: Namespace) -> None:
    found = _model(args, None, []).evaluate(args.data)
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        printing.print_evaluation(found)


def _model(
    args: Namespace, output: Path | None, data: list[Any], plot: Path | None = None
) -> Fitted:
    """Check the outputs, and load the model to read data as the overrides say."""
    overrides = parse_overrides(args.overrides)
    for key in overrides:
        if full_key(key) not in [["data", name] for name in READING_KEYS]:
            raise InputError(
                f"{key}: only these keys of [data] apply here: {', '.join(READING_KEYS)}"
            )
    output_format(output)
    check_outputs([output, plot], data, [args.model])
    return fmjax.load(args.model).with_reading(**{full_key(k)[1]: v for k, v in overrides.items()})


def _check_new(outputs: list[Path | None], overwrite: bool, model: str) -> None:
    check_outputs(outputs, stored=[model])
    for output in filter(None, outputs):
        if output.exists() and not overwrite:
            raise InputError(f"{output} exists; choose another output, or add --overwrite")


def check_gradients_command(args: Namespace) -> int:
    overrides = _overrides(args, {})
    if any(not args.model or not key.startswith("model.") for key in overrides):
        raise InputError("check-gradients takes only keys of [model], beside --model")
    model = args.model and registry.build(
        load_config({"model": {"name": args.model}}, overrides).model
    )
    if model and model.grad is None:
        printing.note(f"{args.model} has no hand gradient, so only autodiff is checked")
    try:
        fmjax.check_gradients(model, seed=abs(args.seed))
    except fmjax.GradientError as error:
        printing.note(str(error))
        return 1
    return 0


def import_command(args: Namespace) -> None:
    _check_new([args.output], args.overwrite, args.file)
    options = {key: getattr(args, key) for key in ("link", "normalized", "field_sizes", "clip")}
    model = fmjax.import_model(args.file, args.format, **options)
    model.save(args.output)
    print(printable(f"saved {model!r} as {args.output}"))


def export_command(args: Namespace) -> None:
    _check_new([args.output, args.features], args.overwrite, args.model)
    output_format(args.features)
    model = fmjax.load(args.model)
    usage = fmjax.export_model(model, args.output, args.format, k=args.k)
    if args.features:
        names = model.feature_names
        write_table({"id": np.arange(len(names)), "feature": names}, args.features)
    for line in f"saved {args.output}; {usage}".splitlines():
        print(printable(line))
