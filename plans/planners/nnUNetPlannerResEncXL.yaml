inherits_from: nnUNetPlannerResEncM
plans_name: nnUNetResEncUNetXLPlans
gpu_memory_gb: 40
budget_gb: 40
2d: {budget: 560000000}
3d: {budget: 3600000000}
