# The demo's attacks, on 200 samples.
max_samples: 200
attacks:
  - {class_path: FGSM, init_args: {eps: 0.1}}
  - {class_path: PGD, init_args: {eps: 0.1}}
  - {class_path: Audit, init_args: {eps: 0.1}}
  - {class_path: CarliniWagnerL2}
  - {class_path: Szegedy}
  - {class_path: MinimumNorm}
