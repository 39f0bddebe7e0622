"""`Recommender`, the entry point of serving.

It parses the arguments of each call. Reads then go to the `RequestRunner` and writes to the `Writer`, which share one
`ServingState`.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import pandas as pd

from recbole_stgcan.config.settings import pop_device_settings
from recbole_stgcan.config.values import validate_option
from recbole_stgcan.data.store import InteractionStore
from recbole_stgcan.dataset_prep.inputs import Records
from recbole_stgcan.dataset_prep.manifest import get_dropped_row_counts
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.dataset_prep.urls import is_postgres_url
from recbole_stgcan.progress import show_status
from recbole_stgcan.serving.follower import JournalFollower, JournalStatus
from recbole_stgcan.serving.index_manager import IndexManager
from recbole_stgcan.serving.reader_options import (
    VENUE_OPTIONS,
    VISIT_OPTIONS,
    parse_reader_options,
    reject_unused_options,
    select_applicable_options,
)
from recbole_stgcan.serving.request import RecommendationRequest, SimilarVenuesRequest
from recbole_stgcan.serving.request_runner import RequestRunner
from recbole_stgcan.serving.result_tables import build_tables, concatenate_results
from recbole_stgcan.serving.results import UnknownUserError
from recbole_stgcan.serving.scorer_loading import load_discovery_scorer
from recbole_stgcan.serving.state_loading import load_state
from recbole_stgcan.serving.writer import Counts, VisitCounts, VisitHook, Writer
from recbole_stgcan.storage.journal import Journal
from recbole_stgcan.storage.journal_lock import SharedJournal
from recbole_stgcan.storage.migrations import get_serving_settings
from recbole_stgcan.storage.pretrained import build_pretrained_settings, require_run_or_source
from recbole_stgcan.storage.run import Run

type IdsArgument = str | int | Iterable[str | int]
type NamesArgument = str | Iterable[str]


class Recommender:
    """Serves recommendations from a finished run, or from the pretrained CountNet and a visit log.

    An instance is thread-safe. As a context manager, it closes its journal on exit.

    Args:
        run: The directory of a finished run. Exactly one of `run` and `source` is required.
        source: A visit log: a file, a directory, a DataFrame, or a list of them.
        places: A venue table, with the columns of `add_places`.
        journal: The SQLite file or the `postgresql://` URL that persists writes. It is replayed if it exists, and
            otherwise created. Without it, added visits and venues are held in memory only. Any number of recommenders
            may share a URL, and each applies the others' writes in a background thread. For the result of
            `share_journal`, that thread starts with `start_following`.
        model: The class of a run's custom model; or with `source`, a model that needs no training.
        min_visitors: The number of other users who must have visited a venue before it is eligible for a user who
            has not. The default is the run's setting, or 3.
        private_categories: Additional categories whose venues are eligible for their own visitors only.
        builtin_privacy_rules: Whether the built-in private categories and home detection apply. The default is the
            run's setting, or True.
        allow_policy_overrides: Whether `candidates` ranks ineligible venues, such as other users' homes.
        **options: Reader options for `source` and `places`, such as `column` and `timezone`; and the device settings
            `threads`, `use_gpu` and `gpu_id`.

    Attributes:
        settings: The model's settings, including the eligibility policy.
        scorer: The model's scorer.
        runner: Runs requests that have already been parsed.
        dropped_rows: The number of unreadable rows in the source, by cause.
        visit_hook: If set, it is called with the new visits of each `observe`, after they are committed and before
            they take effect. It may request recommendations, but must not write.

    Raises:
        UserError: If an option or an input is invalid, the run is unfinished or corrupt, or the journal is in use or
            belongs to other data.
        StorageError: If the journal cannot be opened.
    """

    def __init__(
        self,
        run: str | Path | None = None,
        *,
        source: Records | None = None,
        places: Records | None = None,
        journal: str | Path | SharedJournal | None = None,
        model: str | type | None = None,
        min_visitors: int | None = None,
        private_categories: NamesArgument | None = None,
        builtin_privacy_rules: bool | None = None,
        allow_policy_overrides: bool = False,
        **options: Any,
    ) -> None:
        require_run_or_source(run, source)
        device_settings = pop_device_settings(options)
        read_options = PrepareOptions.parse_strict("Recommender", options)
        self._constructor_options = read_options.get_explicit_values()
        opened_run = Run(run, model) if run else None
        self.settings = get_serving_settings(
            opened_run.settings if opened_run else build_pretrained_settings(model, device_settings)
        ).override_eligibility(min_visitors, private_categories, builtin_privacy_rules)
        allow_policy_overrides = validate_option("allow_policy_overrides", allow_policy_overrides, bool)
        if opened_run and places is None:
            reject_unused_options("a run without --places", self._constructor_options, set())
        elif opened_run:
            reject_unused_options("a run", self._constructor_options, VISIT_OPTIONS)
        with show_status("loading the model", self.settings.show_progress), ExitStack() as cleanup:
            opened_journal = Journal(journal) if journal else None
            if opened_journal:
                cleanup.callback(opened_journal.close)
            self._state, deleted_users = load_state(
                self.settings, opened_run, source, places, opened_journal, read_options, device_settings
            )
            self._writer = Writer(self._state, opened_journal, opened_run, model)
            if opened_journal and opened_journal.is_remote and deleted_users:  # deleted while this replica was stopped
                self._writer.follow_deletion(opened_journal.tombstones.restore_deletion(deleted_users))
            self._writer.synchronize()
            cleanup.pop_all()
        self.scorer = self._state.scorer
        self.dropped_rows = get_dropped_row_counts(self.store.dataset.manifest)
        self.runner = RequestRunner(
            self._state,
            self.settings,
            allow_policy_overrides,
            lambda: load_discovery_scorer(self.settings, self.run, 1, device_settings),
        )
        self.visit_hook: VisitHook | None = None
        self._follower = JournalFollower(self._writer.synchronize)
        if is_postgres_url(journal):
            self.start_following()

    def recommend(
        self,
        user: IdsArgument | None = None,
        *,
        history: Records | None = None,
        time: str | datetime | None = None,
        k: int | None = None,
        offset: int = 0,
        latitude: float | None = None,
        longitude: float | None = None,
        radius_km: float | None = None,
        category: NamesArgument | None = None,
        exclude_category: NamesArgument | None = None,
        max_per_category: int | None = None,
        new_only: bool = False,
        within_days: int | None = None,
        elsewhere: bool = False,
        exclude: IdsArgument | None = None,
        candidates: IdsArgument | None = None,
        explain: bool = False,
        min_visitors: int | None = None,
        private_categories: NamesArgument | None = None,
        builtin_privacy_rules: bool | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Return the top `k` venues for each user.

        Args:
            user: One id, a collection of ids, or a comma-separated string. The default is the users in `history`; or
                else one anonymous user if a position is given; or else all users.
            history: Visits of known or new users that apply to this request only, with the columns of `observe`.
            time: The time of the visit to predict: "now", a time with an offset, or a local time. Only earlier visits
                are used. The default is the next visit whenever it occurs for CountNet, and for other models the last
                visit plus the dataset's median gap.
            k: The number of venues for each user. The default is 10, or all `candidates`.
            offset: The number of ranks to skip. The result has the ranks `offset` + 1 to `offset` + `k`.
            latitude: The current latitude of one user in degrees, for this request only. It requires `longitude`.
            longitude: The current longitude in degrees.
            radius_km: The maximum distance from the position, or else from the user's last venue.
            category: The categories to include, in any letter case.
            exclude_category: The categories to exclude, in any letter case.
            max_per_category: The maximum number of venues in one category, counted over all pages.
            new_only: Whether to exclude the venues that the user has visited.
            within_days: Ranks unvisited venues by the probability of a first visit within this many days of `time`,
                from 1 to 90. It requires CountNet.
            elsewhere: Whether to exclude the last venue, or with a position the venues within 30 m of it.
            exclude: The ids of venues to exclude.
            candidates: The ids of the only venues to rank. An ineligible venue is treated as an unknown id, unless
                the recommender has `allow_policy_overrides`.
            explain: Whether to add the column `explanation`. CountNet, STGCAN and STGCANPlus support it.
            min_visitors: Overrides the recommender's `min_visitors` for this request.
            private_categories: Further private categories for this request.
            builtin_privacy_rules: Overrides the recommender's `builtin_privacy_rules` for this request.
            **options: Reader options for `history`. `timezone` also applies to a local `time`.

        Returns:
            A row for each user and rank, with the columns `user`, `rank`, `venue`, `score`, `probability` (CountNet
            only), the venue's attributes, `distance_km` and `time`. `attrs["left_out"]` lists the users who could not
            be served, and `attrs["skipped_visits"]` counts the unusable visits in `history`.

        Raises:
            UserError: If an option or `history` is invalid.
            UnknownUserError: If no user can be served. It is a `UserError`.
        """
        tables = self.stream(
            user,
            history=history,
            time=time,
            k=k,
            offset=offset,
            latitude=latitude,
            longitude=longitude,
            radius_km=radius_km,
            category=category,
            exclude_category=exclude_category,
            max_per_category=max_per_category,
            new_only=new_only,
            within_days=within_days,
            elsewhere=elsewhere,
            exclude=exclude,
            candidates=candidates,
            explain=explain,
            min_visitors=min_visitors,
            private_categories=private_categories,
            builtin_privacy_rules=builtin_privacy_rules,
            **options,
        )
        return concatenate_results(tables)

    def stream(
        self, user: IdsArgument | None = None, *, history: Records | None = None, **options: Any
    ) -> Iterator[pd.DataFrame]:
        """Yield the result of `recommend` in chunks, so that memory does not grow with the number of users.

        Args:
            user: As for `recommend`.
            history: As for `recommend`.
            **options: The other arguments of `recommend`.

        Yields:
            The rows of several thousand users. A write from another thread takes effect from the next chunk.

        Raises:
            UserError: As for `recommend`, during iteration.
        """
        options["user"] = user
        request = RecommendationRequest.pop_from(options)
        read_options = PrepareOptions.parse_strict("recommend", options, RecommendationRequest.model_fields)
        self._validate_request_options(request, read_options, history)
        yield from build_tables(self.runner.stream_results(request, read_options, history))

    def find_similar_venues(self, venue: str | int, **options: Any) -> pd.DataFrame:
        """Return the venues that the visitors of `venue` also visit. The result does not depend on the model.

        Args:
            venue: The venue's id.
            **options: Any of `k`, `offset`, `radius_km` (from `venue`), `category`, `exclude_category`,
                `max_per_category`, `exclude`, `min_visitors`, `private_categories` and `builtin_privacy_rules`, as
                for `recommend`.

        Returns:
            Up to `k` rows, with the columns `rank`, `venue`, `score`, the venue's attributes and `distance_km`. Each
            venue is eligible for everyone, and has at least `min_visitors` visitors in common with `venue`.

        Raises:
            UserError: If an option is invalid.
            UnknownVenueError: If `venue` is unknown or not eligible for everyone. It is a `UserError`.
        """
        options["venue"] = venue
        request = SimilarVenuesRequest.pop_from(options)
        read_options = PrepareOptions.parse_strict("similar", options, SimilarVenuesRequest.model_fields)
        reject_unused_options("similar", read_options.get_explicit_values(), set())
        return pd.DataFrame(self.runner.run_similar_request(request).columns, copy=False)

    def observe(self, visits: Records, **options: Any) -> VisitCounts:
        """Add visits, which take effect immediately for every user.

        Args:
            visits: A DataFrame, a file, a list of dicts or one dict, with a user, a venue and a time in each row. A
                new venue needs a latitude and a longitude, and may have a category. A known venue is never changed.
            **options: Reader options, such as `column` and `timezone`. The defaults are the dataset's.

        Returns:
            The counts `added` and `already_held`, and `ignored` for visits dated before their user was deleted.

        Raises:
            UserError: If a row is invalid, which rejects the whole batch, or an option has no effect. With a journal,
                a visit dated more than a day ahead is invalid.
            StorageError: If the journal is not writable.
        """
        read_options = parse_reader_options("observe", options, VISIT_OPTIONS, visits)
        return self._writer.add_visits(visits, read_options, self.visit_hook)

    def add_places(self, places: Records, **options: Any) -> Counts:
        """Add or update venues. A field that a row omits keeps its value.

        Args:
            places: A DataFrame, a file, a list of dicts or one dict, with a venue id and any of latitude, longitude,
                category, name, public, private, closed and opening_hours in each row. A new venue needs a position.
            **options: The reader options `column` and `encoding`.

        Returns:
            The numbers of new venues (`added`) and of known ones (`already_held`).

        Raises:
            UserError: If a row is invalid, which rejects the whole batch, or an option has no effect.
            StorageError: If the journal is not writable.
        """
        return self._writer.upsert_venues(places, parse_reader_options("add_places", options, VENUE_OPTIONS, places))

    def forget(self, user: IdsArgument) -> int:
        """Delete users irreversibly from the results, the journal, the run directory and its dataset directory.

        The other runs of the run's comparison, study or search are updated too, and a failure there is logged. The
        users' visits dated before this call are ignored from now on. Later visits by the same id count.

        Args:
            user: One id, or a list of ids. A string is always one id, even if it contains commas.

        Returns:
            The number of visits deleted.

        Raises:
            UnknownUserError: If an id matches no visit and no earlier deletion. The other ids are deleted.
            UserError: If no visit would remain.
            StorageError: If the journal is not writable, or there is none and the run directory is not writable.
        """
        return self._writer.delete_users(user)

    def synchronize(self) -> None:
        """Apply the writes that other processes have committed to the journal. Each write does this first.

        Raises:
            UnavailableError: If the database cannot be reached.
        """
        self._follower.synchronize()

    def start_following(self) -> None:
        """Call `synchronize` every 50 ms in a background thread, which outlasts database outages, until `close`."""
        self._follower.start()

    def get_journal_status(self) -> JournalStatus:
        """Return how far this process lags behind the journal. It never blocks."""
        return self._follower.get_status()

    def prepare_fork(self) -> None:
        """Build the index that forked processes will share, stop following the journal, and close the connection."""
        self._follower.stop()
        self._writer.disconnect()
        self.index_manager.preallocate_index()

    def close(self) -> None:
        """Close the journal, if there is one, so that another process can open it."""
        self._follower.stop()
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def run(self) -> Run | None:
        """The run that is served, or None for a `source`."""
        return self._writer.run

    @property
    def store(self) -> InteractionStore:
        """The current visits and venues. Assigning a store discards the index."""
        return self._state.store

    @store.setter
    def store(self, store: InteractionStore) -> None:
        self._state.replace_store(store)

    @property
    def index_manager(self) -> IndexManager:
        """The index manager of the current store."""
        return self._state.index_manager

    def warm_up(self) -> None:
        """Build the index and load the compiled kernels, so that the first request does not wait for them."""
        self._state.expects_requests = True
        with suppress(UnknownUserError):
            self.recommend(self.store.dataset.log.users.id_by_index[1:2], time="now")
            if self.settings.model == "CountNet":
                self.recommend(self.store.dataset.log.users.id_by_index[1:2], time="now", within_days=1)

    def _validate_request_options(
        self, request: RecommendationRequest, options: PrepareOptions, history: Records | None
    ) -> None:
        """Reject reader options with no effect on the request, unless they repeat the constructor's."""
        applicable = set() if history is None else select_applicable_options(VISIT_OPTIONS, history)
        if isinstance(request.time, datetime) and not request.time.tzinfo:
            applicable.add("timezone")
        names = [
            name
            for name, value in options.get_explicit_values().items()
            if value != self._constructor_options.get(name)
        ]
        reject_unused_options("this call of recommend", names, applicable)
