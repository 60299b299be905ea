# Carlini-Wagner L2.
attacks+:
  - {class_path: CarliniWagnerL2}
