# Makes Whisper get at least half of the words wrong in each clip under --data.root.
model: {class_path: SpeechVictim, init_args: {name: openai/whisper-tiny}}
data: {class_path: SpeechClips}
attacks:
  - class_path: SpeechAttackCallback
    init_args:
      name: speech
      attack: {class_path: SpeechAttack, init_args: {loss: inverted_ctc, norm: l2, start_db: -40, enough_db: -40}}
