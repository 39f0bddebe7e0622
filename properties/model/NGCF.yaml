message_dropout: 0.0  # RecBole applies this dropout in inference too, which makes scores nondeterministic
