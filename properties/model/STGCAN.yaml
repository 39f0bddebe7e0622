embedding_size: 32
dropout_prob: 0.65
user_dropout: 0.2
use_tkg: true                   # false is the paper's -TKG ablation: no graph neighbors
use_st: true                    # false is the paper's -ST ablation: no spatial or temporal intervals
depth: 1                        # H, the number of graph hops
neighbours: 4                   # K, the number of neighbors at each hop
neighbour_decay_per_day: 1.0    # gamma, the decay rate of a user neighbor's weight
aggregator: sum                 # sum, concat or neighbor
neighbour_time: query           # the as-of time of the location neighbors: checkin or query
neighbour_venue: next           # latest: a neighbor's latest venue; next: their venue after the shared one
loss_type: CE                   # CE: sampled softmax; BCE: the paper's sigmoid loss
negatives: 64
learning_rate: 0.006
weight_decay: 2.7
max_decay_per_epoch: 0.6

# The optional terms of docs/models/stgcan.md. The first two follow the paper's text, and the others are extensions.
gap_term: true                  # embeddings of the time gaps before each visit and each query
here_term: true                 # the distance from the current venue to the candidate
clock_term: true                # attention to visits at a similar time of day and on the same day type
before_term: true               # attention to visits that followed a venue near the current one
again_term: true                # attention to visits at the current venue
pace_term: true                 # attention to visits that followed a similar time gap
returns_term: true              # the candidate's visit count and attention in the user's history
category_term: true             # a category embedding, added to the venue embedding
preference_scale: 0.3           # lambda, the weight of the embedding product in the score
