MAX_ITEM_LIST_LENGTH: 50
embedding_size: 50
n_layers: 2
dropout_prob: 0.2
max_interval: 256
min_time_unit_hours: 1.0    # lower bound of a user's time unit
loss_type: CE               # CE: sampled softmax; BCE: the original loss
negatives: 128              # shared by the steps of a sequence; with BCE, their weights sum to 1
# With the search's learning_rate of 0.012, training converges too slowly on unfiltered data.
train_batch_size: 800
learning_rate: 0.006
weight_decay: 0.0
