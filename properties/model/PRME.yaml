MAX_ITEM_LIST_LENGTH: 1
embedding_size: 135
alpha: 0.2              # weight of the preference distance; the transition distance has 1 - alpha
threshold_hours: 6.0    # after a longer gap the last venue is ignored
loss_type: CE           # CE: sampled softmax; BPR: the original loss
softmax_draws: 256
negatives: 1            # per target, with loss_type: BPR
learning_rate: 0.004
weight_decay: 0.0333
