// Tests tables, SVG charts and TensorBoard event files.
#include "helpers/helpers.h"
#include "report/chart.h"
#include "report/table.h"
#include "report/tensorboard.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

TEST(Table, EscapesCellsInEachFormat) {
  const Table table{{"a", "b"}, {{"=cmd()", "-1.5"}, {"<b>|\"x\"", ""}}};
  EXPECT_EQ(table.to_csv(), "\"a\",\"b\"\n\"'=cmd()\",-1.5\n\"<b>|\"\"x\"\"\",\n");
  EXPECT_THAT(table.to_markdown(), HasSubstr(R"(| \<b>\|"x" |)"));
  EXPECT_THAT(table.to_html(), HasSubstr("<td>&lt;b&gt;|&quot;x&quot;</td>"));
}

TEST(Chart, SkipsNanValuesAndHandlesEmptyCurves) {
  EXPECT_THAT((Chart{"", "", {{"<c>", {0, NAN, 1}}}}.to_svg()),
              testing::AllOf(HasSubstr(R"(points="62.0,230.0 462.0,30.0 ")"), HasSubstr("&lt;c&gt;")));
  EXPECT_THAT((Chart{"", "", {{"none", {NAN}}, {"flat", {}}}}.to_svg()), testing::Not(HasSubstr("nan")));
}

TEST(TensorBoard, WritesFramedEvents) {
  const TemporaryDirectory directory;
  EventFile(directory.get_path(), 0).add_scalar(7, "t", 1);
  const Bytes bytes = read_file(directory / list_directory(directory.get_path()).at(0));
  // Expect the first record's length and checksum as TensorBoard's writer produces them, and then the
  // serialized step and value.
  EXPECT_EQ(as_string_view(bytes).substr(0, 12), std::string_view("\x1a\0\0\0\0\0\0\0\x12\x9b\xd8\x2d", 12));
  EXPECT_THAT(std::string(as_string_view(bytes)),
              HasSubstr(std::string("\x10\x07\x2a\x0a\x0a\x08\x0a\x01t\x15\0\0\x80\x3f", 14)));
}

}  // namespace
}  // namespace nnunet
