from duolane.models.config import ImageConfig, ModelConfig, TextConfig


def test_the_schema_of_a_config_change_has_every_key(server):
    route = server.get("/openapi.json").json()["paths"]["/models/{name}/config"]["patch"]
    keys = route["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert keys.keys() == ModelConfig.model_fields.keys()
    for name, section in (("image", ImageConfig), ("text", TextConfig)):
        assert keys[name]["anyOf"][0]["properties"].keys() == section.model_fields.keys()
