# Szegedy's attack from each class to each other, on 200 samples.
attacks+:
  - class_path: AttackCallback
    init_args: {attack: {class_path: Szegedy}, target: all, max_samples: 200}
