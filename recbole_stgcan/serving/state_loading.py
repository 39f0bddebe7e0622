"""Loads the initial `ServingState` of a `Recommender`."""

from typing import Any

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.data.ingestion import validate_venues
from recbole_stgcan.data.store import InteractionStore
from recbole_stgcan.dataset_prep.inputs import Records, resolve_sources
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.source_rows import read_venue_table
from recbole_stgcan.dataset_prep.tombstones import Tombstones
from recbole_stgcan.serving.scorer_loading import load_pretrained_scorer, load_run_scorer
from recbole_stgcan.serving.state import ServingState
from recbole_stgcan.storage.journal import Journal
from recbole_stgcan.storage.pretrained import load_dataset_from_source
from recbole_stgcan.storage.run import Run


def load_state(
    settings: Settings,
    run: Run | None,
    source: Records | None,
    venue_table: Records | None,
    journal: Journal | None,
    options: PrepareOptions,
    device_settings: dict[str, Any],
) -> tuple[ServingState, list[str]]:
    """Load the scorer and the data of `run`, or else of `source`, and apply `journal` and `venue_table` to them.

    Args:
        settings: The model's settings.
        run: The run to serve, or None.
        source: The visit log to serve if there is no run.
        venue_table: A table of venue attributes, or None.
        journal: The open journal, or None.
        options: The reader options for `source` and `venue_table`.
        device_settings: Overrides of `threads`, `use_gpu` and `gpu_id`.

    Returns:
        The state, and the ids of the run's users whom `journal` deletes.
    """
    deleted_users: list[str] = []
    tombstones = journal.tombstones if journal else Tombstones()
    if run:
        scorer, dataset = load_run_scorer(run, device_settings)
        dataset, deleted_users = dataset.apply_tombstones(tombstones)
        if deleted_users:
            scorer.remove_users(deleted_users)
    else:
        dataset = load_dataset_from_source(source, venue_table, options, for_serving=True, tombstones=tombstones)
        scorer = load_pretrained_scorer(settings, dataset)
    store = journal.replay(dataset) if journal else InteractionStore(dataset)
    if run and venue_table is not None:
        store.venue_table = validate_venues(store, venue_table, options)
        store.upsert_venues(store.venue_table, overwrite=False)
    elif journal:  # the dataset already contains the table, but cannot distinguish a blank field from a default
        store.venue_table = read_venue_table(resolve_sources(source, venue_table, options)[1], options)
    if journal:
        journal.reconcile_venue_table(store)
    return ServingState(scorer, store), [user for user in deleted_users if user not in dataset.log.users]
