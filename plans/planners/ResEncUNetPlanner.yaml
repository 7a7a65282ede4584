# A residual encoder with a light decoder.
plans_name: nnUNetResEncUNetPlans
shares_data_with: nnUNetPlans
residual_encoder: true
encoder_blocks: [1, 3, 4, 6]
decoder_convs: 1
2d: {budget: 135000000, fit_batch_size: 12}
3d: {budget: 680000000}
