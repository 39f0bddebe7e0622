embedding_size: 50
geography_size: 16
n_layers: 2
dropout_prob: 0.35
use_decoder: false      # the target-aware attention decoder
learning_rate: 0.002
weight_decay: 0.02
loss_type: CE           # CE: sampled softmax; BCE: the original loss
softmax_draws: 128

# Settings of the original loss (loss_type: BCE).
negatives: 5
nearest_venues: 2000    # negatives are sampled from this many nearest neighbours of the target
uniform_share: 0.25     # fraction of the negatives that is sampled uniformly instead
temperature: 1.0
