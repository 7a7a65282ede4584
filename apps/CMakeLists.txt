add_library(nnunet_cli STATIC cli/command.cpp cli/console.cpp cli/flag_hints.cpp cli/options.cpp)
target_include_directories(nnunet_cli PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(nnunet_cli PUBLIC nnunet_support PRIVATE absl::strings cxxopts::cxxopts)

add_custom_target(apps)
add_dependencies(apps plugins nnunet)

# nnunet_add_apps(MODULE name...) builds each nnunet_NAME from NAME.cpp, and links it to MODULE.
function(nnunet_add_apps module)
  foreach(name IN LISTS ARGN)
    add_executable(app_${name} ${name}.cpp)
    set_target_properties(app_${name} PROPERTIES OUTPUT_NAME nnunet_${name})
    target_link_libraries(app_${name} PRIVATE nnunet_cli nnunet_${module})
    add_dependencies(apps app_${name})
    install(TARGETS app_${name} DESTINATION bin)
    install(FILES completion.bash RENAME nnunet_${name} DESTINATION share/bash-completion/completions)
  endforeach()
endfunction()

nnunet_add_apps(dataset convert_MSD_dataset convert_old_nnUNet_dataset make_phantoms)
nnunet_add_apps(preprocess extract_fingerprint plan_experiment preprocess plan_and_preprocess move_plans_between_datasets)
nnunet_add_apps(evaluate evaluate_folder evaluate_simple ensemble determine_postprocessing apply_postprocessing
  accumulate_crossval_results find_best_configuration)
nnunet_add_apps(model_archive export_model_to_zip install_pretrained_model_from_zip download_pretrained_model_by_url)
nnunet_add_apps(report plot_overlay_pngs)
nnunet_add_apps(predict predict predict_from_modelfolder)
nnunet_add_apps(onnx_export export_onnx)
nnunet_add_apps(train train report run)
nnunet_add_apps(benchmark benchmark sweep doctor)
