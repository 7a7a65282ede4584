#include "formats/b2nd.h"
#include "formats/gzip.h"
#include "formats/npz.h"
#include "formats/pth.h"
#include "helpers/helpers.h"

namespace nnunet {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

constexpr std::array kSampleValues{0.F, 1.F, 2.F, 3.F, 4.F, 5.F};
ArrayView make_2x3_array() { return {ElementType::from_type<float>(), {2, 3}, as_byte_view(kSampleValues)}; }

TEST(Pickle, RoundTripsValuesAndArrays) {
  const Json value{{"list", {1, -70000, 2.5, nullptr, true}}, {"text", "é"}, {"empty", Json::object()}};
  const Pickle pickle(PickleWriter()
                          .open_dict()
                          .write_value("v")
                          .write_value(value)
                          .write_value("a")
                          .write_array(make_2x3_array())
                          .close_dict()
                          .finish());
  EXPECT_EQ(pickle.get_root().at("v").to_json(), value);
  EXPECT_EQ(pickle.get_root().at("a").to_json(), Json({{0, 1, 2}, {3, 4, 5}}));
}

TEST(Pickle, RecordsCallsWithoutExecutingThem) {
  const TemporaryDirectory directory;
  const std::string command = "touch '" + (directory / "ran").string() + "'";
  const Pickle pickle(
      PickleWriter().write_global("os", "system").write_mark().write_value(command).close_call().finish());
  EXPECT_TRUE(pickle.get_root().is_call_to("system"));
  EXPECT_FALSE(fs::exists(directory / "ran"));
}

TEST(Pickle, RejectsSelfReferentialList) {
  EXPECT_ERROR(Pickle("\x80\x02]q\x00h\x00"s + "a.").get_root().to_json(), "nested too deeply");
}

TEST(Pickle, RejectsTruncatedInputAndDoesNotCrashOnCorruptInput) {
  const std::string valid_pickle =
      PickleWriter().open_dict().write_value("a").write_array(make_2x3_array()).close_dict().finish();
  for (std::size_t prefix_bytes = 0; prefix_bytes < valid_pickle.size(); ++prefix_bytes)
    EXPECT_THROW(Pickle(valid_pickle.substr(0, prefix_bytes)), Error) << prefix_bytes;
  Random random{1};
  int rejected_count = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string corrupt_pickle = valid_pickle;
    corrupt_pickle[random.uniform_int(std::ssize(valid_pickle))] = static_cast<char>(random.uniform_int(256));
    try {
      Pickle(corrupt_pickle).get_root().to_json();
    } catch (const std::exception&) {
      ++rejected_count;
    }
  }
  EXPECT_GT(rejected_count, 1000);
}

TEST(Pth, RoundTripsTensorsWithSharedStorage) {
  const TemporaryDirectory directory;
  PthWriter writer;
  writer.open_list();
  writer.write_tensor(make_2x3_array()).write_tensor(make_2x3_array()).close_list();
  writer.save(directory / "a.pth");
  const PthReader reader(directory / "a.pth");
  EXPECT_THAT(reader.describe_tensor(reader.get_root().get_item(1)).shape, ElementsAre(2, 3));
  EXPECT_THAT(reader.read_tensor(reader.get_root().get_item(1)), testing::ElementsAreArray(kSampleValues));
  EXPECT_THAT(ZipReader(directory / "a.pth").list_entry_names(),
              testing::Not(testing::Contains("archive/data/1")));
}

TEST(Zip, DetectsCorruptEntry) {
  const TemporaryDirectory directory;
  NpzWriter writer(directory / "a.npz", "x", make_2x3_array().shape);
  writer.append(kSampleValues);
  writer.commit();
  NpzReader reader(directory / "a.npz", "x");
  std::vector<float> values(6);
  reader.read(2, std::span(values).subspan(2));
  reader.read(0, std::span(values).first(2));
  EXPECT_THAT(values, testing::ElementsAreArray(kSampleValues));
  EXPECT_ERROR(reader.read(1, values), "cut short");
  const Bytes npy_bytes = ZipReader(directory / "a.npz").read("x.npy");
  EXPECT_THAT(parse_npy(as_string_view(npy_bytes)).to_buffer<float>(),
              testing::ElementsAreArray(kSampleValues));
  Bytes bytes = read_file(directory / "a.npz");
  bytes[as_string_view(bytes).find(as_byte_view(kSampleValues)) + 7] ^= 1;
  write_file(directory / "a.npz", as_string_view(bytes));
  EXPECT_ERROR(ZipReader(directory / "a.npz").read("x.npy"), "damaged");
  EXPECT_ERROR(NpzReader(directory / "a.npz", "x").read(0, values), "damaged");
}

TEST(Array, AppliesAndValidatesStrides) {
  ArrayView array = make_2x3_array();
  array.use_fortran_order();
  EXPECT_THAT(array.to_buffer<float>(), ElementsAre(0, 2, 4, 1, 3, 5));
  array.strides = {1, 3};
  EXPECT_ERROR(array.to_buffer<float>(), "fewer values");
  EXPECT_ERROR(compute_element_count(std::array<Index, 3>{1 << 30, 1 << 30, 1 << 30}), "limit");
}

TEST(Gzip, ConcatenatesMembersAndRejectsTruncatedOrOversizedData) {
  const std::string compressed_data =
      std::string(as_string_view(compress_gzip("abc"))) + std::string(as_string_view(compress_gzip("def")));
  EXPECT_EQ(as_string_view(decompress_gzip(compressed_data, 100)), "abcdef");
  EXPECT_ERROR(decompress_gzip(compressed_data.substr(0, compressed_data.size() - 1), 100), "cut short");
  EXPECT_ERROR(decompress_gzip(compressed_data, 4), "longer than its header");
}

TEST(B2nd, ReadsSubregion) {
  const TemporaryDirectory directory;
  Random random{2};
  const Image image(2, {21, 70, 131}, make_random_floats(Index{2} * 21 * 70 * 131, random));
  write_b2nd(directory / "a.b2nd",
             {ElementType::from_type<float>(), {2, 21, 70, 131}, as_byte_view(image.values)});
  const Buffer<float> region =
      B2ndReader(directory / "a.b2nd")
          .read<float>(std::array<Index, 4>{1, 20, 33, 60}, std::array<Index, 4>{2, 21, 34, 131});
  EXPECT_EQ(compute_max_difference(region, std::span(image.get_row(1, 20, 33) + 60, 71)), 0);
}

}  // namespace
}  // namespace nnunet
