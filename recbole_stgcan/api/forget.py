"""The `forget` job."""

import json
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from recbole_stgcan.data.containers import ContainerUnion
from recbole_stgcan.dataset_prep.urls import is_postgres_url
from recbole_stgcan.errors import UserError
from recbole_stgcan.serving.id_parsing import parse_ids, parse_ids_to_delete
from recbole_stgcan.storage.journal_lock import parse_journal_location


def forget(
    run: str | Path | None = None,
    *,
    user: Any = None,
    journal: str | Path | None = None,
    model: str | type | None = None,
    data_path: str | Path | None = None,
) -> int:
    """Delete users from a run and its dataset directory, from a journal, or from both. The source is not modified.

    If the run belongs to a comparison, a study or a search, the users are also deleted from its other results on the
    same data. An unfinished run among them is deleted.

    Args:
        run: The run directory.
        user: One id, a list of ids, or a comma-separated string. A string that is itself a stored or deleted id is
            never split.
        journal: The journal file, which no server may have open; or a `postgresql://` URL, whose servers all apply the
            deletion to their results and their run directories.
        model: The run's model, if it is not built in.
        data_path: The parent directory of the run's dataset, if it has been moved.

    Returns:
        The number of visits deleted.

    Raises:
        UserError: If an id matches no visit. The other ids are deleted, and every id gets a tombstone. Also if
            another result of the run's job could not be updated, for example because it needs another `model`.
        StorageError: If the journal, the run or its dataset is not writable.
    """
    if not (run or journal) or user is None:
        raise UserError("forget needs --user=ID, and --run=DIR or --journal=FILE or both.")
    if journal and isinstance(location := parse_journal_location(journal), Path) and not location.is_file():
        raise UserError(f"There is no journal {journal}. Check the --journal path.")
    if data_path and not run:
        raise UserError(f"--data_path={data_path} has no effect without --run.")

    from recbole_stgcan.dataset_prep.tombstones import Deletion
    from recbole_stgcan.storage.dataset_deletion import delete_from_dataset
    from recbole_stgcan.storage.journal import Journal
    from recbole_stgcan.storage.run import Run
    from recbole_stgcan.storage.run_deletion import delete_from_run
    from recbole_stgcan.storage.sibling_deletion import delete_from_siblings

    stored_run = Run(run, model) if run else None
    counts = Counter[str]()
    with ExitStack() as stack:
        can_create = not is_postgres_url(journal)  # a wrong database must not become a journal
        open_journal = stack.enter_context(closing(Journal(journal, can_create))) if journal else None
        known_users = ContainerUnion(
            open_journal or (), *((stored_run.vocabulary.users, stored_run.tombstones) if stored_run else ())
        )
        users = parse_ids("user", user, known_users)
        if not users:
            raise UserError(f"Bad value for --user: {user!r} contains no id.")
        is_split = (
            isinstance(user, str) and not user.startswith("[") and users != parse_ids_to_delete(user, known_users)
        )
        if is_split and stored_run and stored_run.has_unrecorded_deletions:
            raise UserError(
                f"--user={user} is ambiguous: it may be one id that an earlier release deleted from this run. "
                f"To delete several users, write --user='{json.dumps(users)}'."
            )
        deletion = Deletion(users)
        if open_journal:
            if stored_run:
                dataset = stored_run.load_dataset()
                deletion.add_stays(dataset.get_stays(users))
                open_journal.add_missing_base_visitors(dataset)
            counts.update(open_journal.delete_users(deletion))
            open_journal.vacuum()
    if stored_run:
        run_counts = Counter(delete_from_run(stored_run.folder, deletion, model))
        stored_run = Run(stored_run.folder, model)
        sibling_counts, errors = delete_from_siblings(stored_run, deletion, model)
        dataset_counts = Counter(delete_from_dataset(stored_run, deletion, data_path))
        counts.update(run_counts | sibling_counts | dataset_counts)  # they hold copies of the same visits
        if errors:
            raise UserError(f"The deletion is incomplete. Fix the cause, and repeat forget. {' '.join(errors)}")
    if unmatched_users := [user for user in users if not counts[user]]:
        locations = (("the run in", run), ("the journal", open_journal and open_journal.label))
        description = " or ".join(f"{label} {path}" for label, path in locations if path)
        removal_note = f" Removed {counts.total():,} visits of the other users." if counts.total() else ""
        raise UserError(
            f"User {', '.join(unmatched_users)} is not in {description}. Check the id.{removal_note} "
            "A tombstone was recorded, so visits by that id in the source that are dated before now are ignored."
        )
    return counts.total()
