MAX_ITEM_LIST_LENGTH: 1
embedding_size: 135
alpha: 0.2              # weight of the preference space against the transition space
threshold_hours: 6.0    # after a longer gap the last venue is ignored
loss_type: CE           # a sampled softmax; or BPR, its own
softmax_draws: 256
negatives: 1            # for its own loss
learning_rate: 0.012
weight_decay: 0.1
