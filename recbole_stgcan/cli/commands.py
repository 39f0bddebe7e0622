"""The commands. Each has an option for every named parameter of its job, plus those that the job forwards."""

import argparse
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import yaml

import recbole_stgcan
from recbole_stgcan.api.recommend import stream_recommendations
from recbole_stgcan.cli import printing
from recbole_stgcan.cli.options import Option, Options, extract_function_options, extract_model_options
from recbole_stgcan.config.plugins import find_installed_plugins, load_plugin_defaults
from recbole_stgcan.config.registry import MODEL_GROUPS, find_plugin_class, list_default_files, resolve_model_name
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.serving.request import RecommendationRequest, SimilarVenuesRequest


class Command(NamedTuple):
    """A subcommand, which runs the package's function of the same name.

    Attributes:
        summary: The description in the list of commands, which is shown without importing any job.
        print_result: Prints the job's return value.
        forwarded_options: The options that the job accepts through `**kwargs`, and those of `print_result`.
        default_model: The model whose settings `--help` lists, or None if the command accepts no model settings.
    """

    summary: str
    print_result: Callable[..., None]
    forwarded_options: Options
    default_model: str | None = None


_READ_OPTIONS = extract_model_options(PrepareOptions)
_REQUEST_OPTIONS = extract_model_options(RecommendationRequest)
_POLICY_OPTIONS = {
    name: _REQUEST_OPTIONS[name] for name in ("min_visitors", "private_categories", "builtin_privacy_rules")
}
_SOURCE_OPTIONS = {
    "source": Option(
        "The visit log: a file, a directory, a quoted glob pattern, a journal, or with --query a database URL "
        "(postgresql://... or sqlite:///PATH). It may be repeated."
    ),
    "places": Option("A venue table with positions, categories, names, opening hours, and privacy and closure flags."),
}
_CONFIG_OPTIONS = {"config_files": Option("Comma-separated YAML files with settings and options.")}
_DATASET_OPTIONS = {
    **_SOURCE_OPTIONS,
    "data_path": Option("The directory that contains the prepared datasets. The default is dataset/."),
    **_CONFIG_OPTIONS,
    **_READ_OPTIONS,
}
_TRAINING_OPTIONS = {
    **_DATASET_OPTIONS,
    **_POLICY_OPTIONS,
    "preset": Option("A named group of settings; `paper` selects the settings of the STGCAN paper."),
}
_INFERENCE_OPTIONS = {
    **_SOURCE_OPTIONS,
    "model": Option(
        "With --run, the MODULE:CLASS of a custom model, which permits its import. With --source, a model that "
        "requires no training; the default is the pretrained CountNet."
    ),
    **_POLICY_OPTIONS,
    "threads": Option("The number of CPU threads."),
    "use_gpu": Option("Whether to use an available GPU, regardless of the training device.", is_boolean=True),
    "gpu_id": Option("The index of the GPU to use."),
    **_READ_OPTIONS,
}
OUTPUT_OPTIONS = {
    "format": Option("The output format: table, csv, json, geojson or parquet. It defaults to the suffix of --output."),
    "output": Option("The file to write instead of standard output."),
}

COMMANDS = {
    "train": Command(
        "Prepare the dataset, train a model and test it. This is the default command.",
        printing.print_run,
        _TRAINING_OPTIONS,
        "STGCAN",
    ),
    "prepare": Command(
        "Convert a dataset to RecBole's atomic files in DATA_PATH/DATASET.",
        print,
        # The job rejects --output with a message that names the options to use instead.
        _DATASET_OPTIONS
        | {
            "show_progress": Option("Whether to show a status line on a terminal.", is_boolean=True),
            "output": Option(argparse.SUPPRESS),
        },
    ),
    "evaluate": Command(
        "Evaluate a finished run on its own queries or on later visits, or the pretrained CountNet on a log.",
        printing.print_evaluation,
        _INFERENCE_OPTIONS,
    ),
    "compare": Command(
        "Evaluate several models on the same queries. Set one model's setting with --MODEL.SETTING=VALUE.",
        printing.print_comparison,
        _TRAINING_OPTIONS,
        "STGCAN",
    ),
    "check": Command(
        "Test a model for data leakage and for conformance to the model interface.",
        printing.print_check_report,
        _CONFIG_OPTIONS,
        "STGCAN",
    ),
    "export": Command(
        "Write the queries of a split, without their targets, for an external method.", print, _DATASET_OPTIONS, "Habit"
    ),
    "score": Command(
        "Compute the metrics of an external method's predictions for exported queries.",
        printing.print_evaluation,
        _DATASET_OPTIONS,
        "Habit",
    ),
    "tune": Command(
        "Search hyperparameters on the validation split with Ray Tune, and test the best trial.",
        printing.print_search,
        _TRAINING_OPTIONS,
        "STGCAN",
    ),
    "study": Command(
        "Run the ablations and parameter sweeps of the STGCAN paper.",
        printing.print_comparison,
        _TRAINING_OPTIONS,
        "STGCAN",
    ),
    "recommend": Command(
        "Recommend the next venues for --user or a position; by default for all users in --history or the dataset.",
        printing.write_recommendations,
        _REQUEST_OPTIONS | OUTPUT_OPTIONS | _INFERENCE_OPTIONS,
    ),
    "similar": Command(
        "List the venues that the visitors of --venue also visit.",
        printing.write_table,
        extract_model_options(SimilarVenuesRequest) | OUTPUT_OPTIONS | _INFERENCE_OPTIONS,
    ),
    "serve": Command("Serve recommendations and accept visits over HTTP.", lambda _: None, _INFERENCE_OPTIONS),
    "forget": Command("Delete users permanently from a run or a journal.", printing.print_deletion_count, {}),
    "report": Command("Write report.html for the output of train, compare, tune, study, evaluate or score.", print, {}),
}


def load_job(command_name: str) -> Callable:
    """Import and return the function that a command calls. `recommend` streams its result to bound its memory."""
    return stream_recommendations if command_name == "recommend" else getattr(recbole_stgcan, command_name)


def collect_options(command_name: str) -> Options:
    """Return the options of a command: the named parameters of its job, followed by the forwarded options."""
    # The forwarded description takes precedence, because a docstring also covers Python types such as DataFrames.
    return extract_function_options(load_job(command_name)) | COMMANDS[command_name].forwarded_options


def format_command_list() -> str:
    """Return the section of `--help` that lists the commands."""
    lines = (f"  {name:<10} {command.summary}" for name, command in COMMANDS.items())
    return "\n".join(["commands, each with its own --help:", *lines])


def format_settings_help(model: str) -> str:
    """Return the section of `--help` that lists the models, and the default settings of `model`."""
    model = resolve_model_name(model)
    names = ", ".join([*MODEL_GROUPS["all"], *find_installed_plugins()])
    models = f"Models: {names}, and RecBole's general and sequential models by name."
    heading = f"Settings of {model}, each given as --SETTING=VALUE. A later block overrides an earlier one."
    blocks = [path.read_text("utf-8").rstrip() for path in list_default_files(model)]
    if plugin_class := find_plugin_class(model):
        blocks.append(yaml.safe_dump(load_plugin_defaults(plugin_class, {})))
    return "\n\n".join([textwrap.fill(models, 110), heading, *(textwrap.indent(block, "  ") for block in blocks)])
