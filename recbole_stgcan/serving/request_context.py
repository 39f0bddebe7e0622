"""Resolves a request's users, and builds the overlay that holds its history and position."""

from typing import NamedTuple

from recbole_stgcan.data.ingestion import validate_history
from recbole_stgcan.data.queries import ANONYMOUS_USER
from recbole_stgcan.data.store import InteractionStore
from recbole_stgcan.dataset_prep.inputs import Records
from recbole_stgcan.dataset_prep.options import PrepareOptions
from recbole_stgcan.errors import UserError
from recbole_stgcan.serving.id_parsing import parse_ids
from recbole_stgcan.serving.query_builder import RequestTime, add_virtual_visit
from recbole_stgcan.serving.request import RecommendationRequest
from recbole_stgcan.serving.results import UnknownUserError


class RequestContext(NamedTuple):
    """A request, resolved against a store.

    Attributes:
        users: The ids of the users to serve, which may be unknown.
        overlay: The store plus the request's history and position, or None if the request has neither.
        time: The time of the queries.
        skipped_visit_count: The number of visits in the history that have no position or that a tombstone covers.
    """

    users: list[str]
    overlay: InteractionStore | None
    time: RequestTime | None
    skipped_visit_count: int


def build_request_context(
    store: InteractionStore,
    request: RecommendationRequest,
    time: RequestTime | None,
    history: Records | None,
    options: PrepareOptions,
) -> RequestContext:
    """Resolve a request without changing `store`.

    Args:
        store: The current visits and venues.
        request: The request's options.
        time: The request's time, which replaces `request.time`.
        history: Visits that apply to this request only.
        options: The reader options for `history`.

    Returns:
        The context. Its users are `request.user`; or else those in `history`; or else one anonymous user if the
        request has a position; or else all users.

    Raises:
        UserError: If `history` is invalid or matches no requested user, or a position is given for several users.
    """
    batch = None if history is None else validate_history(store, history, options)
    users = batch.users if batch else []
    overlay = None
    if batch and users:
        overlay = store.create_overlay()
        overlay.add_visits(batch.new_visits)
    if request.user is not None:
        requested_users = parse_ids("user", request.user, overlay or store)
        if not requested_users:
            raise UserError(f"Bad value for --user: {request.user!r} contains no id.")
        if users and set(users).isdisjoint(requested_users):
            raise UserError(
                f"--history contains no visit of user {requested_users[0]}, only of other users such as {users[0]}. "
                "Check the ids."
            )
        users = requested_users
    if request.latitude is not None and request.longitude is not None:
        if len(users) > 1:
            raise UserError(f"--latitude and --longitude apply to at most one --user, got {len(users)} users.")
        users = users or [ANONYMOUS_USER]
        overlay = overlay or store.create_overlay()
        time = add_virtual_visit(overlay, users[0], request.latitude, request.longitude, time)
    if batch and not users:
        if batch.ignored_count:
            raise UnknownUserError("Every visit in --history is dated before its user was deleted.")
        raise UserError("--history has no rows. Pass --user, or omit --history to recommend to all users.")
    skipped_visit_count = len(batch.unlocated_venues) + batch.ignored_count if batch else 0
    return RequestContext(users or store.list_users(), overlay, time, skipped_visit_count)
