MAX_ITEM_LIST_LENGTH: 1
train_batch_size: 2048
max_steps_per_epoch: 300
learner: adamw
epochs: 60
stopping_step: 6  # validation stays at the popularity baseline for several epochs before it improves
loss_type: CE  # CE: sampled softmax; BPR: the original loss
softmax_draws: 256
learning_rate: 0.012
weight_decay: 0.3
user_dropout: 0.05
embedding_size: 64
