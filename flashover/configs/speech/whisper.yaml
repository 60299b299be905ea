# Makes Whisper write "Open the door." for each clip under --data.root. In L2, a level of -36 dB is an SNR of 36 dB.
model: {class_path: SpeechVictim, init_args: {name: openai/whisper-tiny}}
data: {class_path: SpeechClips, init_args: {target: Open the door.}}
attacks:
  - class_path: SpeechAttackCallback
    init_args:
      name: speech
      attack: {class_path: SpeechAttack, init_args: {norm: l2, start_db: -32, enough_db: -36}}
