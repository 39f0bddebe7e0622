embedding_size: 24
hidden_size: 32
dropout_prob: 0.7
user_dropout: 0.4
counted_history: 500            # the number of latest check-ins that the count features cover
own_places: 32                  # the maximum number of visited venues on the shortlist
new_places: 16                  # the minimum number of shortlist entries for novel venues
negatives: 128
without: []                     # feature groups to ablate: recency, clock, sequence, rhythm, crowd, category, distance, attention
train_batch_size: 800
loss_type: CE
learning_rate: 0.01
weight_decay: 0.3
weight_averaging: 2.0

# STGCAN's encoder. use_tkg is off, because the user neighbors do not improve accuracy on every dataset.
use_st: true
use_tkg: false
depth: 1
neighbours: 4
neighbour_decay_per_day: 1.0
aggregator: sum
