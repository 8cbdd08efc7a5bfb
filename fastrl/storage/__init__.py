"""Checkpoints, the history of metrics, demonstrations and other projects' files.

docs/files.md describes the container, which is HDF5 in its format 1.10. The manifest's `kind` is "policy", "agent",
"demonstrations" or the name of a replay buffer's class. Its `arrays` have the `keys` and the `crc32` of each array, and
the array's dataset lies at the path of those keys, percent-encoded. The entries of each kind follow.

A policy file has `policy`, which a checkpoint has too:

- It holds the spaces, the architecture, `weights`, `observation_mean`, `observation_std` and `observation_clip`.
- In `weights`, those of a user's network come first, in the order in which it made them. For Dict and Tuple actions,
  the output layer has the scores of the discrete parts and then the outputs of the Box parts. Within each of these two
  groups, a Dict's parts are sorted by name and a Tuple's keep their order. `log_std` has an entry for each entry of the
  Box parts, in that same order.
- Recurrent cells are PyTorch's, with the gates in its order. `gru_input/w` and `gru_state/w` are the transposes of its
  `weight_ih` and `weight_hh`. An LSTM's state is h and then c.
- The first image's convolutions are named `conv0`, `conv1` and so on, and the second's begin with `image1_conv0`. A
  value head is the last column of `out/w`.
- `architecture/images` has three things for each image: its index among the observation's arrays, whether its channels
  come first, and what divides them. That is one number or one for each channel, and 0 stands for running statistics. An
  image policy without this entry has one uint8 image, with its channels at the shorter end and divided by 255.
- `architecture/network` is a user's network. It has the names and shapes of the weights, and either a `chain` of dense
  layers or a `program` for the player. Every address in a program is checked before it is played.
- `expert` is the expert of a guided policy.
- `levels` and `intervals` are the levels of an InfoGAIL or HGAIL policy, and the steps for which their codes hold.
- A team has `agents`, `turn_based` and `shared` in place of one policy. For each network, `shared` has the `agents`
  that use it, its `policy`, and their `biases`. An agent's row of `biases` is added to the bias of the first layer that
  reads inputs other than images and those of a user's network. Without an agent index there are no rows.

A checkpoint also has these:

- `algorithm`, `settings` and `preset`. `subclass` is the name of a user's class, which is never imported.
- `environment`: its id, module, arguments, engine and workers.
- `not_stored`: the names of arguments that were Python objects.
- `tasks`: the `policy` and `environment` of each task, if the run has several.
- `best`: the best `policy`, with its `tasks`, `steps`, `eval_return` and `on_eval_env`. A run's best.h5 has these same
  entries, and the `environment`.
- `counters` and `history`: the steps, updates and horizon, and the metrics of every iteration.
- `changes`: any changes of settings, as the bytes of changes.jsonl.
- `learner` and `parts`: the optimiser's moments, other networks, running statistics and TensorFlow's thread count. The
  noise table of ES is not stored, because its size and seed make it again.
- `envs`: the states and random streams of compiled environments. A compiled game adds who has each seat, and the moves
  that wait for their player's next turn.
- `value_network`: a user's value network, stored like the policy's.
- `critic`: that of an off-policy agent for Box actions, with which it can serve as an `expert`.
- `learner/pool`: SelfPlay's past versions, as rings of `weights`, `biases`, `mean`, `std`, `steps` and `ratings`, with
  the count `taken` and the present `rating`.
- `opponents/policies`: the policies of those of SelfPlay's `opponents` that are paths, in their order.
- `demonstrations`: the expert's steps, for BC and for GAIL and its variants.

Demonstrations have `observations`, `actions`, `timesteps` and any extras, with a row for each step. Observations,
actions and masks that have parts get an array for each part. `episode_ends/observations` has each episode's final
observation, where those are known.

A replay buffer has its constructor's arguments in `settings`, its generator's state in `rng`, and its rows in
`content`. If it stores stacked frames once, `settings/frames` has the start, shape and axis of each image in each such
field. `content/frames` has the distinct planes, as rows of `bytes` and of `floats`. The field itself is then stored as
bytes: an int32 for each plane of each image, followed by the field's other values. A number n from 0 up means row n of
`bytes`, and a negative n means row -1 - n of `floats`. A replay without `frames` holds whole observations, which are
split into planes as it loads.
"""
