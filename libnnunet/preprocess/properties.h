// The properties file of a preprocessed case or a saved probability map: CASE.pkl, or CASE_properties.json,
// which nnU-Net 2.9 writes and which is only read here.
#pragma once

#include "preprocess/class_locations.h"
#include "preprocess/prepare.h"

namespace nnunet {

inline constexpr std::array kPropertiesSuffixes{".pkl", "_properties.json"};

// Returns the case's name, or nullopt if `file_name` has neither suffix.
std::optional<std::string> parse_properties_file_name(const std::string& file_name);

// Returns the newer of the case's two files, or the .pkl file if neither exists.
fs::path find_properties_file(const fs::path& directory, const std::string& name);

// `stamp` identifies the settings and raw files that the case was preprocessed from (see `CaseStamp`).
void write_properties(const fs::path& file, const ImageReader& reader, const CaseGeometry& geometry,
                      std::span<const ClassLocations> locations = {}, const std::string& stamp = "");

CaseGeometry read_case_geometry(const fs::path& file, const AxisOrder& transpose);
std::vector<ClassLocations> read_class_locations(const fs::path& file);  // empty if the file has none

// Returns "" if `file` is missing, corrupt, or was written by nnU-Net.
std::string read_stamp(const fs::path& file);

}  // namespace nnunet
