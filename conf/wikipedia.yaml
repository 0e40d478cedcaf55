# yaml-language-server: $schema=pipeline.schema.json
# The Wikipedia edits of Druid's tutorials (wikiticker-2015-09-12-sampled.json.gz), with each editor's continent added.
#
#   export COUNTRY_CODES=$PWD/country-codes.csv     # from the `datasets/country-codes` data package
#   oakflow send conf/wikipedia.yaml wikiticker-2015-09-12-sampled.json.gz
#   oakflow run conf/wikipedia.yaml --until-caught-up
#   oakflow druid apply conf/wikipedia.yaml
#   oakflow query conf/wikipedia.yaml 'SELECT continent, COUNT(*) AS edits FROM wikipedia GROUP BY 1'
name: ${PIPELINE_NAME:-wikipedia}
state_dir: ${STATE_DIR:-state/wikipedia}
kafka:
  bootstrap_servers: ${KAFKA:-localhost:9092}
source:
  topics: ["${PIPELINE_NAME:-wikipedia}"]
  time: {field: time, format: iso}
  fields:
    channel: string
    namespace: string
    page: string
    user: string
    comment: string
    cityName: string
    regionName: string
    regionIsoCode: string
    metroCode: string
    countryName: string
    countryIsoCode: string
    isAnonymous: boolean
    isMinor: boolean
    isNew: boolean
    isRobot: boolean
    isUnpatrolled: boolean
    added: long
    deleted: long
    delta: long
steps:
  # Only anonymous edits have a country. `NA` is both Namibia's code and North America's, and is not read as null.
  - lookup:
      file: ${COUNTRY_CODES}
      match: {countryIsoCode: ISO3166-1-Alpha-2}
      add: {continent: Continent}
outputs:
  - topic: ${PIPELINE_NAME:-wikipedia}-enriched
    pushdown: true
    # Without rollup, every field is a dimension and each edit is one row.
    datasource:
      name: ${PIPELINE_NAME:-wikipedia}
      segments: day
druid:
  url: ${DRUID:-http://localhost:8888}
