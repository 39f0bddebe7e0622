# Defaults for RecBole's built-in models. RecBole's file for a model overrides them, and model/NAME.yaml overrides both.
MAX_ITEM_LIST_LENGTH: 50
train_batch_size: 512
max_steps_per_epoch: null
learner: adam
learning_rate: 0.001
weight_decay: 0.0
user_dropout: 0.0  # some models, such as EASE, cannot learn an out-of-vocabulary user
