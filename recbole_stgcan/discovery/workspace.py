"""The limits that bound the work of one discovery query, and the scratch buffers of its kernels."""

from collections import namedtuple
from typing import NamedTuple

import numpy as np

from recbole_stgcan.index.interaction_index import InteractionIndex
from recbole_stgcan.index.jit import inline_jit
from recbole_stgcan.index.primitives import assign_column_indices
from recbole_stgcan.index.spatial_index import MAX_TREE_DEPTH
from recbole_stgcan.index.statistics import FIRST_BIN_COLUMN, TIME_BIN_COUNT

MAX_HISTORY_LENGTH = 1000  # the number of the user's latest visits that are counted
SEED_COUNT = 96  # the seeds are the venues that the user has visited most recently
SEED_ENTRY_BUDGET = 4096  # the number of other users' visits that are read, over all seeds
MAX_ENTRIES_PER_SEED = 256
SESSION_RADIUS = 2  # the number of visits that are read on each side of another user's visit to a seed
NEIGHBOR_COUNT = 96
VISITS_PER_NEIGHBOR = 128
VISITS_PER_CANDIDATE = 48
COLLABORATIVE_QUOTA = 96
CANDIDATE_COUNT = 192
COMPETITOR_COUNT = SEED_COUNT + CANDIDATE_COUNT
# Kernels do not check bounds, so this must cover every source of venues.
MAX_SLOT_COUNT = 1 + MAX_HISTORY_LENGTH + 2 * SESSION_RADIUS * SEED_ENTRY_BUDGET + NEIGHBOR_COUNT * VISITS_PER_NEIGHBOR

SessionSums = namedtuple("SessionSums", "session session_recent adjacent")
NeighborSums = namedtuple(
    "NeighborSums", "neighbor_count overlap cosine cosine_recent recent_overlap companion companion_recent repeat"
)
SESSION = assign_column_indices(SessionSums)
NEIGHBOR = assign_column_indices(NeighborSums, after=SESSION)
SECOND_ORDER_COLUMN = NEIGHBOR[-1] + 1
SUM_COLUMN_COUNT = SECOND_ORDER_COLUMN + 1
SIMILARITY = assign_column_indices(namedtuple("Similarity", "overlap cosine recent_overlap companion last_seed"))
# The rows of `DiscoveryWorkspace.seeds`. Positions are offsets in km from the last venue, which float32 holds exactly.
SEED = assign_column_indices(namedtuple("Seed", "x y z uniform recency visits mixture"))
COMPETITOR = assign_column_indices(namedtuple("Competitor", "x y z visitors"))


class DiscoveryWorkspace(NamedTuple):
    """Scratch buffers. A *slot* is a row of `sums`; slot 0 stays zero, and stands for every venue without a slot."""

    slot_count: np.ndarray  # [1]
    venue_slot: np.ndarray  # [venues]
    is_excluded: np.ndarray  # [venues] visited, or already a candidate
    slot_venue: np.ndarray  # [slots] the visited venues come first, most recent first
    slot_neighbor: np.ndarray  # [slots] 1 + the rank of the last neighbor who added to the slot
    sums: np.ndarray  # [slots, SUM_COLUMN_COUNT]
    own_visits: np.ndarray  # [1 + MAX_HISTORY_LENGTH, 3] by slot: the user's visit count, and last and first age in s
    seeds: np.ndarray  # [SEED, SEED_COUNT]
    competitors: np.ndarray  # [COMPETITOR, COMPETITOR_COUNT] the seeds, followed by the unfiltered candidates
    competitor_venues: np.ndarray  # [COMPETITOR_COUNT] 0 for padding
    category_counts: np.ndarray  # [categories, 2] the user's venues and visits
    time_profile: np.ndarray  # the shares of the user's venues by time bin, in the columns of a row of totals
    similarities: np.ndarray  # [users, SIMILARITY]
    co_visitor_count: np.ndarray  # [1]
    co_visitors: np.ndarray  # [SEED_ENTRY_BUDGET]
    neighbors: np.ndarray  # [NEIGHBOR_COUNT]
    neighbor_slots: np.ndarray  # [NEIGHBOR_COUNT, 1 + VISITS_PER_NEIGHBOR] a count, and the distinct slots
    scores: np.ndarray
    stack: np.ndarray  # [MAX_TREE_DEPTH]


def allocate_workspace(index: InteractionIndex) -> DiscoveryWorkspace:
    """Return zeroed buffers for the dimensions of `index`."""
    return DiscoveryWorkspace(
        slot_count=np.ones(1, np.int32),
        venue_slot=np.zeros(len(index.venue_table), np.int32),
        is_excluded=np.zeros(len(index.venue_table), bool),
        slot_venue=np.zeros(MAX_SLOT_COUNT, np.int32),
        slot_neighbor=np.zeros(MAX_SLOT_COUNT, np.uint8),
        sums=np.zeros((MAX_SLOT_COUNT, SUM_COLUMN_COUNT), np.float32),
        own_visits=np.zeros((1 + MAX_HISTORY_LENGTH, 3)),
        seeds=np.zeros((len(SEED), SEED_COUNT), np.float32),
        competitors=np.zeros((len(COMPETITOR), COMPETITOR_COUNT), np.float32),
        competitor_venues=np.zeros(COMPETITOR_COUNT, np.int32),
        category_counts=np.zeros((len(index.venue_table.categories), 2), np.float32),
        time_profile=np.zeros(FIRST_BIN_COLUMN + TIME_BIN_COUNT, np.float32),
        similarities=np.zeros((len(index.users), len(SIMILARITY)), np.float32),
        co_visitor_count=np.zeros(1, np.int32),
        co_visitors=np.zeros(SEED_ENTRY_BUDGET, np.int32),
        neighbors=np.zeros(NEIGHBOR_COUNT, np.int32),
        neighbor_slots=np.zeros((NEIGHBOR_COUNT, 1 + VISITS_PER_NEIGHBOR), np.int32),
        scores=np.zeros(CANDIDATE_COUNT + MAX_TREE_DEPTH),
        stack=np.zeros(MAX_TREE_DEPTH, np.int32),
    )


@inline_jit
def get_or_add_slot(workspace: DiscoveryWorkspace, venue: int) -> int:
    """Return the slot of `venue`, and assign the next free one if it has none."""
    if workspace.venue_slot[venue] == 0:
        workspace.venue_slot[venue] = workspace.slot_count[0]
        workspace.slot_venue[workspace.slot_count[0]] = venue
        workspace.slot_count[0] += 1
    return workspace.venue_slot[venue]


@inline_jit
def reset_slots(workspace: DiscoveryWorkspace, category: np.ndarray, visited_count: int) -> None:
    """Zero what a query has accumulated, given each venue's `category` and the number of visited slots."""
    for slot in range(1, 1 + visited_count):
        workspace.own_visits[slot, 0] = 0
        for column in range(2):
            workspace.category_counts[category[workspace.slot_venue[slot]], column] = 0
    for slot in range(1, workspace.slot_count[0]):
        workspace.venue_slot[workspace.slot_venue[slot]] = workspace.slot_neighbor[slot] = 0
        for column in range(SUM_COLUMN_COUNT):
            workspace.sums[slot, column] = 0
    for column in range(len(workspace.time_profile)):
        workspace.time_profile[column] = 0
    for user in workspace.co_visitors[: workspace.co_visitor_count[0]]:
        for column in range(len(SIMILARITY)):
            workspace.similarities[user, column] = 0
    workspace.slot_count[0] = 1
