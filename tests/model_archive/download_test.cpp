// Tests of downloading from a loopback server that the test starts, and of URL validation, which opens no
// connection.
#include "model_download/download.h"
#include "formats/hash.h"
#include "formats/zip.h"
#include "helpers/loopback_server.h"
#include "model_download/http.h"

namespace nnunet {
namespace {

TEST(Download, FollowsRedirectsAndVerifiesChecksum) {
  const TemporaryDirectory directory;
  ZipWriter writer(directory / "model.zip", false);
  writer.add_buffers("Dataset001_A/model/fold_0/checkpoint_final.pth", {"weights"});
  writer.commit();
  const std::string archive(as_string_view(read_file(directory / "model.zip")));
  const LoopbackServer server([&](const std::string& request) {
    if (!request.contains("User-Agent: nnunet-cpp/")) return make_http_response(403, "");
    if (request.starts_with("GET /moved"))
      return make_http_response(302, "moved", "Location: /model.zip\r\n");
    if (request.starts_with("GET /loop")) return make_http_response(302, "moved", "Location: /loop\r\n");
    return make_http_response(200, archive);
  });
  const fs::path results_directory = directory / "results";
  EXPECT_ERROR(
      download_models({}, server.get_url("moved"), results_directory, false, compute_sha256("other")),
      compute_sha256(archive));
  EXPECT_ERROR(download_models({}, server.get_url("moved"), results_directory, false, "abc"),
               "64 hexadecimal digits");
  EXPECT_ERROR(download_models({}, server.get_url("loop"), results_directory, false), "redirects more than");
  EXPECT_TRUE(fs::is_empty(results_directory));
  for (const std::string& checksum : {compute_sha256(archive), std::string()})
    EXPECT_THAT(download_models({}, server.get_url("moved"), results_directory, false, checksum),
                testing::SizeIs(1));
  EXPECT_EQ(as_string_view(read_file(results_directory / "Dataset001_A/model/fold_0/checkpoint_final.pth")),
            "weights");
}

TEST(Download, RequiresHttpsOrLoopbackOrChecksum) {
  using RedirectChain = std::vector<std::string>;
  for (const RedirectChain& redirect_chain : {RedirectChain{"https://a.invalid/m", "HTTPS://b.invalid/m"},
                                              RedirectChain{"http://localhost:1/m", "http://[::1]/m"},
                                              RedirectChain{"http://127.0.0.2/m", "https://a.invalid/m"}})
    EXPECT_NO_THROW(validate_redirect_chain(redirect_chain, false)) << redirect_chain.back();
  for (const RedirectChain& redirect_chain :
       {RedirectChain{"http://a.invalid/m"}, RedirectChain{"a.invalid/m"},
        RedirectChain{"HTTP://127.0.0.1.a.invalid/m"}, RedirectChain{"http://localhost@a.invalid/m"},
        RedirectChain{"http://127.0.0.1/m", "http://a.invalid/m"},
        RedirectChain{"https://a.invalid/m", "http://127.0.0.1/m"}}) {
    EXPECT_ERROR(validate_redirect_chain(redirect_chain, false), "`sha256`");
    EXPECT_NO_THROW(validate_redirect_chain(redirect_chain, true)) << redirect_chain.back();
  }
  EXPECT_ERROR(validate_redirect_chain(RedirectChain{"ftp://a.invalid/m"}, true), "ftp");
}

TEST(Download, ErrorsOmitCredentials) {
  for (const std::string url : {"http://user:secret@a.invalid/m", "http://a.invalid/m?token=secret",
                                "ftp://user:secret@a.invalid/m", "http://user:secret@a.invalid:port/m"}) {
    EXPECT_THAT([&] { validate_redirect_chain({&url, 1}, false); },
                testing::ThrowsMessage<Error>(testing::Not(testing::HasSubstr("secret"))));
  }
}

}  // namespace
}  // namespace nnunet
