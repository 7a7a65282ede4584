inherits_from: nnUNetPlannerResEncM
plans_name: nnUNetResEncUNetLPlans
gpu_memory_gb: 24
budget_gb: 24
2d: {budget: 380000000}
3d: {budget: 2100000000}
