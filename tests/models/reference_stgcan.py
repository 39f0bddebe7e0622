"""A reference implementation of docs/models/stgcan.md, with loops over queries, candidates and neighbors."""

import math
from collections import namedtuple

import torch

from recbole_stgcan.data.interactions import Split

HOUR_S = 3600
DAY_S = 86400

Event = namedtuple("Event", "user venue time_s")


class ReferenceSTGCAN:
    """Computes STGCAN's scores from the weights of `experiment.model`. Local names follow the equations' symbols."""

    def __init__(self, experiment):
        self.model = experiment.model
        self.encoder = experiment.model.encoder
        self.settings = experiment.settings
        self.venues = experiment.dataset.venue_table
        self.checkins = experiment.dataset.checkins
        events = experiment.dataset.log.events
        events = events.take_rows(events.split == Split.TRAIN)
        self.events = list(map(Event, events.user.tolist(), events.venue.tolist(), events.time_s.tolist(), strict=True))

    def compute_distance_km(self, origin, destination):
        """Return the haversine distance."""
        lat1, lat2 = (math.radians(self.venues.latitude[venue]) for venue in (origin, destination))
        lon1, lon2 = (math.radians(self.venues.longitude[venue]) for venue in (origin, destination))
        haversine = (
            math.sin((lat2 - lat1) / 2) ** 2 + math.cos(lat1) * math.cos(lat2) * math.sin((lon2 - lon1) / 2) ** 2
        )
        return 2 * 6371 * math.asin(math.sqrt(haversine))

    def find_user_neighbors(self, root):
        latest_by_user = {}
        for event in sorted(self.events, key=lambda event: event.time_s)[::-1]:  # Among ties, the last event is first.
            if event.venue == root.venue and event.time_s < root.time_s and event.user != root.user:
                latest_by_user.setdefault(event.user, event)
        return list(latest_by_user.values())[: self.settings.neighbours]

    def find_location_neighbors(self, root):
        neighbors = []
        for visit in self.find_user_neighbors(root):
            history = [event for event in self.events if event.user == visit.user and event.time_s < root.time_s]
            if self.settings.neighbour_venue == "latest":
                neighbors.append(history[-1])
            else:
                next_index = len(history) - history[::-1].index(visit)
                neighbors += history[next_index : next_index + 1]
        return neighbors

    def aggregate_hop(self, aggregation, depth, node, logits, neighbor_vectors):
        pooled = sum_weighted(compute_softmax(logits), neighbor_vectors) + torch.zeros_like(node)
        inputs = {"sum": node + pooled, "concat": torch.cat([node, pooled]), "neighbor": pooled}
        return node + aggregation.gate * torch.tanh(aggregation.layers[depth - 1](inputs[self.settings.aggregator]))

    def compute_user_vector(self, event, depth):
        """Return r^depth."""
        if depth == 0:
            return self.encoder.users.weight[event.user]
        neighbors = self.find_user_neighbors(event)
        return self.aggregate_hop(
            self.encoder.user_aggregation,
            depth,
            self.compute_user_vector(event, depth - 1),
            [
                math.exp(-self.settings.neighbour_decay_per_day * (event.time_s - neighbor.time_s) / DAY_S)
                for neighbor in neighbors
            ],
            [self.compute_user_vector(neighbor, depth - 1) for neighbor in neighbors],
        )

    def compute_location_logits(self, venue, time_s, neighbors):
        """Return the logits of ρ."""
        return [
            1 / (1 + (time_s - neighbor.time_s) / HOUR_S) + 1 / (1 + self.compute_distance_km(venue, neighbor.venue))
            for neighbor in neighbors
        ]

    def compute_location_vector(self, event, depth):
        """Return z after `depth` hops."""
        if depth == 0:
            return self.encoder.venues.weight[event.venue]
        neighbors = self.find_location_neighbors(event)
        return self.aggregate_hop(
            self.model.location_aggregation,
            depth,
            self.compute_location_vector(event, depth - 1),
            self.compute_location_logits(event.venue, event.time_s, neighbors),
            [self.compute_location_vector(neighbor, depth - 1) for neighbor in neighbors],
        )

    def get_query_time_s(self, row):
        """Return t* of the query that follows `row`."""
        return self.checkins.time_s[row + 1 if self.settings.target_time else row]

    def embed_time(self, tables, gap_s, time_s):
        rows = {"gap": min(int(math.log2(1 + gap_s // 60)), 15), "clock": time_s // HOUR_S % 24}
        return sum(
            tables[term].weight[row]
            for term, row in rows.items()
            if self.settings.use_st and getattr(self.settings, f"{term}_term")
        )

    def embed_venue(self, venue):
        vector = self.encoder.venues.weight[venue]
        if self.settings.category_term:
            return vector + self.model.categories.weight[self.venues.category[venue]]
        return vector

    def compute_term_weights(self, h, last_row):
        """Return the feature weights of each enabled term."""
        counts = {"clock": 2, "before": 1, "again": 1, "pace": 1, "here": 3} if self.settings.use_st else {}
        counts["returns"] = 3
        counts = {term: count for term, count in counts.items() if getattr(self.settings, f"{term}_term")}
        if not counts:
            return {}
        log_gap = math.log1p((self.get_query_time_s(last_row) - self.checkins.time_s[last_row]) / HOUR_S)
        weights = iter(self.model.term_weights.linear(torch.cat([h, torch.tensor([log_gap])])))
        return {term: [next(weights) for _ in range(count)] for term, count in counts.items()}

    def compute_visit_features(self, first_row, last_row, row):
        """Return, by term, the features that the visit in `row` adds to the logit of α."""
        venue = self.checkins.venue
        time_s = self.checkins.time_s
        query_s = self.get_query_time_s(last_row)
        visit_s = self.get_query_time_s(row - 1) if row > first_row else time_s[row]
        clock_h = (query_s - visit_s) / HOUR_S % 24
        is_query_weekend, is_visit_weekend = ((seconds // DAY_S + 3) % 7 >= 5 for seconds in (query_s, visit_s))
        log_query_gap = math.log1p((query_s - time_s[last_row]) / HOUR_S)
        log_visit_gap = math.log1p((time_s[row] - time_s[max(row - 1, first_row)]) / HOUR_S)
        predecessor_km = self.compute_distance_km(venue[last_row], venue[row - 1]) if row > first_row else math.inf
        return {
            "clock": [math.log1p(min(clock_h, 24 - clock_h)), float(is_query_weekend != is_visit_weekend)],
            "before": [min(math.log1p(predecessor_km / 0.05), 4)],
            "again": [float(venue[row] == venue[last_row])],
            "pace": [abs(log_query_gap - log_visit_gap)],
        }

    def compute_candidate_features(self, visited, candidate, alpha):
        """Return, by term, the features of `candidate` after a history with the venues `visited`."""
        distance_km = self.compute_distance_km(visited[-1], candidate)
        visit_count = visited.count(candidate)
        attention = sum_weighted(alpha, [float(venue == candidate) for venue in visited])
        return {
            "here": [
                math.log1p(distance_km / 0.3),
                min(math.log1p(distance_km / 0.03), 3),
                float(candidate == visited[-1]),
            ],
            "returns": [
                float(visit_count > 0),
                math.log1p(visit_count),
                self.settings.use_st * torch.log1p(attention / 0.01),
            ],
        }

    def compute_scores(self, first_row, last_row):
        """Return every venue's score for the query after `last_row`, with a history that starts at `first_row`."""
        model = self.model
        encoder = self.encoder
        settings = self.settings
        venue = self.checkins.venue
        time_s = self.checkins.time_s
        user = self.checkins.user[first_row]
        rows = range(first_row, last_row + 1)
        query_s = self.get_query_time_s(last_row)
        scale = settings.embedding_size**0.5
        depth = settings.depth if settings.use_tkg else 0
        a = compute_slope(encoder.distance_acceptance, user)
        b = compute_slope(encoder.time_acceptance, user)

        x = {
            j: self.compute_user_vector(Event(user, venue[j], time_s[j]), depth)
            + self.embed_venue(venue[j])
            + encoder.hours.weight[get_hour_of_week(time_s[j])]
            + self.embed_time(model.step_terms.of_visit, time_s[j] - time_s[max(j - 1, first_row)], time_s[j])
            for j in rows
        }
        y = {
            j: x[j]
            + encoder.query_hours.weight[get_hour_of_week(self.get_query_time_s(j))]
            + self.embed_time(model.step_terms.of_query, self.get_query_time_s(j) - time_s[j], self.get_query_time_s(j))
            for j in rows
        }
        attention = encoder.attention
        logits = [
            attention.query(y[last_row]) @ attention.key(y[j]) / scale
            - settings.use_st * a * math.log1p(self.compute_distance_km(venue[last_row], venue[j]))
            - settings.use_st * b * math.log1p((time_s[last_row] - time_s[j]) / HOUR_S)
            for j in rows
        ]
        h = attention.norm(y[last_row] + sum_weighted(compute_softmax(logits), [attention.value(y[j]) for j in rows]))

        term_weights = self.compute_term_weights(h, last_row)
        alpha = compute_softmax(
            [
                model.visit_attention.query(h) @ model.visit_attention.key(x[j]) / scale
                - b * math.log1p((query_s - time_s[j]) / HOUR_S)
                + sum_terms(term_weights, self.compute_visit_features(first_row, last_row, j))
                for j in rows
            ]
        )
        as_of_s = query_s if settings.neighbour_time == "query" else time_s[last_row]
        neighbors = self.find_location_neighbors(Event(user, venue[last_row], as_of_s)) if depth else []
        projected_z = [model.last_hop(self.compute_location_vector(neighbor, depth - 1)) for neighbor in neighbors]
        beta = [
            torch.sigmoid(model.pull(h)[0] - model.pull_decay * math.log1p((as_of_s - neighbor.time_s) / HOUR_S))
            for neighbor in neighbors
        ]
        visited = venue[rows].tolist()
        sources = [*visited, *(neighbor.venue for neighbor in neighbors)]

        scores = []
        for p in range(1, len(self.venues)):
            rho = compute_softmax(self.compute_location_logits(p, as_of_s, neighbors))
            v = settings.preference_scale * self.embed_venue(p)
            v = v + model.location_aggregation.gate * sum_weighted(rho, projected_z)
            near = [(1 + self.compute_distance_km(p, source) / 0.02) ** -a for source in sources]
            scores.append(
                h @ v
                + model.venue_bias.weight[p, 0]
                + settings.use_st * model.location_weight * torch.log(1e-6 + sum_weighted([*alpha, *beta], near))
                + sum_terms(term_weights, self.compute_candidate_features(visited, p, alpha))
            )
        return torch.stack(scores)


def compute_slope(layer, user):
    """Evaluate the paper's interpolation at the intervals 0 and 1, and return the decrease."""
    span = layer.span[user]
    inv = span * layer.shared + layer.personal.weight[user]
    at_zero, at_one = ((layer.lower * (span - interval) + layer.upper * interval) / span @ inv for interval in (0, 1))
    return at_zero - at_one


def get_hour_of_week(time_s):
    return (time_s // HOUR_S + 72) % 168  # 1 January 1970 was a Thursday.


def sum_weighted(weights, values):
    return sum(weight * value for weight, value in zip(weights, values, strict=True))


def sum_terms(weights, features):
    return sum(sum_weighted(weights[term], features[term]) for term in features if term in weights)


def compute_softmax(logits):
    return torch.stack([torch.as_tensor(logit) for logit in logits]).softmax(0) if logits else []
