# The smallest L2 perturbation of each sample.
attacks+:
  - {class_path: MinimumNorm}
