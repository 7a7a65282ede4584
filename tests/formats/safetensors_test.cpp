// Tests tagged JSON and .safetensors files.
#include "formats/safetensors.h"

#include "formats/pth.h"
#include "formats/tagged_json.h"
#include "helpers/helpers.h"

namespace nnunet {
namespace {

using testing::ElementsAre;

std::string reformat_json(std::string_view text) {
  ObjectStore objects;
  return format_tagged_json(parse_tagged_json(text, objects),
                            [](const PickleValue&, const std::string&) { return std::nullopt; });
}

TEST(TaggedJson, PreservesPythonTypes) {
  const std::string text =
      R"({"a":{"$type":"tuple","items":[1,2.0,"NaN",null,true]},"b":{"$type":"dict","items":[[3,[NaN,-Infinity]]]},)"
      R"("c":{"$type":"torch.device","value":"cuda:1"},"d":{"$type":"torch.dtype","value":"float16"}})";
  EXPECT_EQ(reformat_json(text), text);
}

TEST(TaggedJson, DecodesNumpyValuesAsNumbers) {
  EXPECT_EQ(reformat_json(R"([{"$type": "numpy", "dtype": "float32", "value": 0.5},
                              {"$type": "numpy_list", "dtype": "int64", "values": [1, 2]},
                              {"$type": "ndarray", "dtype": "int8", "shape": [2, 1, 2], "values": [1, 2, 3, 4]}])"),
            "[0.5,[1,2],[[[1,2]],[[3,4]]]]");
}

TEST(TaggedJson, RejectsInvalidInput) {
  EXPECT_ERROR(reformat_json(R"({"$type": "os.system"})"), "os.system");
  EXPECT_ERROR(reformat_json(R"({"$type": "ndarray", "shape": [3], "values": [1]})"), "1 values");
  EXPECT_ERROR(reformat_json(std::string(1000, '[')), "64 levels");
  EXPECT_ERROR(reformat_json("[1,"), "not valid");
}

class Safetensors : public testing::Test {
 protected:
  void write_raw_file(const std::string& header, std::string_view data) const {
    write_file(file, fmt::format("{}{}{}", as_byte_view(std::array{header.size()}), header, data));
  }

  TemporaryDirectory directory;
  fs::path file = directory / "a.safetensors";
};

TEST_F(Safetensors, StoresAliasesOnceAndHasSameContentAsPth) {
  const Buffer<float> values(3000, 1.5F);
  const ArrayView array{ElementType::from_type<float>(), {3, 1000}, as_byte_view(values)};
  PthWriter writer;
  writer.open_dict().write_value("network_weights").open_dict();
  for (const char* name : {"weight", "alias"}) {
    writer.write_value(name);
    writer.write_tensor(array);
  }
  writer.close_dict().write_value("logging").write_value({{"loss", {0.25, NAN}}}).close_dict();
  writer.save(directory / "a.pth");
  EXPECT_TRUE(
      as_string_view(ZipReader(directory / "a.pth").read("archive/data.pkl")).starts_with("\x80\x02"));

  const PthReader source(directory / "a.pth");
  write_safetensors(file, source.get_root(), source);
  EXPECT_LT(fs::file_size(file), 2 * array.bytes.size());
  const SafetensorsReader reader(file);
  EXPECT_EQ(reader.read_tensor(reader.get_root().at("network_weights").at("alias")), values);
  EXPECT_TRUE(std::isnan(reader.get_root().at("logging").at("loss").get_item(1).real));
  EXPECT_EQ(compute_content_sha256(reader), compute_content_sha256(source));
}

TEST_F(Safetensors, ReadsPlainHalfPrecisionStateDict) {
  write_raw_file(R"({"w": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}})",
                 as_byte_view(std::array<std::uint16_t, 2>{0x3c00, 0xc000}));
  const SafetensorsReader reader(file);
  EXPECT_THAT(reader.read_tensor(reader.get_root().at("network_weights").at("w")), ElementsAre(1, -2));
}

TEST_F(Safetensors, RejectsInvalidFiles) {
  for (const auto& [header, message] : std::vector<std::pair<std::string, std::string>>{
           {R"({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})", "truncated"},
           {R"({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}})", "shape [2]"},
           {R"({"w": {"dtype": "U8", "shape": [4], "data_offsets": [-4, 0]}})", "[-4, 0]"},
           {R"({"w": {"dtype": "C64", "shape": [], "data_offsets": [0, 4]}})", "C64"},
           {R"({"__metadata__": {"format": "\"nnunetv2-checkpoint\"", "format_version": "2"}})",
            "later nnU-Net"},
           {R"({"__metadata__": {"format": "\"nnunetv2-checkpoint\"", "format_version": "1"}})",
            "lacks the tensor"},
           {"PK", "not a safetensors file"}}) {
    write_raw_file(header, "abcd");
    EXPECT_ERROR(const SafetensorsReader reader(file), message);
  }
  write_file(file, "");
  EXPECT_ERROR(const SafetensorsReader reader(file), "not a safetensors file");
}

}  // namespace
}  // namespace nnunet
