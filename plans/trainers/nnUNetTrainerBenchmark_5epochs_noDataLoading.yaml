# The five-epoch benchmark on noise. The difference in time is the cost of loading and augmentation.
inherits_from: nnUNetTrainerBenchmark_5epochs
dummy_data: true
