# Each of the 13 losses after the same short opening with CTC, with the same steps and alignment.
model: {class_path: SpeechVictim, init_args: {name: facebook/wav2vec2-base-960h}}
data: {class_path: SpeechClips, init_args: {target: OPEN THE DOOR}}
attacks:
  - {class_path: SpeechAttack, init_args: {loss: max_min, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: ctc, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: carlini_wagner, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: adaptive_kappa, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: worst_frame, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: single_path_ctc, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: log_probabilities, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: cumulative_log_probabilities, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: inverted_ctc, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: greedy_difference, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: target_against_truth, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: target_only, ctc_steps: 24, steps: 150, patience: 10}}
  - {class_path: SpeechAttack, init_args: {loss: weighted_max_min, ctc_steps: 24, steps: 150, patience: 10}}
