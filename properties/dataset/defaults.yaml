# Preparation options for each kind of dataset. A named dataset's own file may override these under `options`.

# A user-supplied log is not filtered: rare venues account for many visits, so dropping them would inflate the metrics.
log:
  min_user_checkins: 1
  min_venue_checkins: 1
  merge_within_minutes: 30
  keep_duplicates: false
  max_dropped_share: 0.1

# A named dataset is filtered as in the published experiments.
benchmark:
  min_user_checkins: 10
  min_venue_checkins: 10
  merge_within_minutes: 0
  keep_duplicates: false
  max_dropped_share: 0.1

# A source with its own split and trajectories is left unmodified.
trajectories:
  min_user_checkins: 1
  min_venue_checkins: 1
  merge_within_minutes: 0
  keep_duplicates: true
  max_dropped_share: 0.1
