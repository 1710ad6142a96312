graph [
  DateObtained "14/01/11"
  GeoLocation "Examplia"
  Network "An invented backbone, in the style of the Internet Topology Zoo"
  Note "Two nodes have no name, and two
links join the same cities [see the map]."
  Backbone 1
  label "Examplenet"
  node [
    id 0
    label "Zürich"
    Longitude 8.55
    Internal 1
    Latitude 47.36667
  ]
  node [
    id 1
    label "None"
    hyperedge 1
    Internal 1
  ]
  node [
    id 2
    label "New York"
    Longitude -74.00597
    Internal 1
    Latitude 40.71427
  ]
  node [
    id 10
    label "None"
    Internal 0
  ]
  edge [
    source 0
    target 1
    LinkSpeed "10"
    LinkLabel "10 Gbit/s"
    LinkSpeedUnits "G"
    LinkSpeedRaw 10000000000.0
    key 0
  ]
  edge [
    source 0
    target 1
    LinkLabel "OC-48 #2"
    key 0
  ]
  edge [
    source 1
    target 2
    id "e2"
    LinkSpeedRaw 1e+09
  ]
  edge [
    source 1
    target 10
    distance 412.5
  ]
]
