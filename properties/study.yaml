# The experiments of the STGCAN paper, and an ablation of each score term.
# Each entry of a section overrides the listed settings; all others keep their values.
ablation:
  STGCAN: {}
  no TKG: {use_tkg: false}
  no ST: {use_st: false}
terms:
  no gap: {gap_term: false}
  no here: {here_term: false}
  no clock: {clock_term: false}
  no before: {before_term: false}
  no again: {again_term: false}
  no pace: {pace_term: false}
  no returns: {returns_term: false}
  no category: {category_term: false}
embedding_size: [10, 20, 30, 40, 50, 60]
depth: [1, 2, 3]
neighbours: [1, 2, 4, 6]
